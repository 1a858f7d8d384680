//! Which of a command's arguments a well-known program will run as code.
//!
//! An input that is pasted into such an argument could run commands, or would at least be garbled by its own quotes.

use super::path::base_name;

/// What a program does with one of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Value,
    /// An argument of `grep` or `sed`, in which braces may have a meaning of their own.
    Pattern,
    /// The script of a POSIX shell.
    Script,
    /// Code in a language that uses braces, such as awk. The text says how to pass an input instead.
    Program(&'static str),
    /// Any other code, or the name of the program to run, with the same advice.
    Code(&'static str),
}

impl Role {
    /// Takes on `other`, unless this role is code already: in `ssh HOST grep {}`, the pattern is still remote code.
    pub fn restrict(&mut self, other: Self) {
        if matches!(self, Self::Value | Self::Pattern) && other != Self::Value {
            *self = other;
        }
    }
}

const POSIX_SHELLS: &[&str] =
    &["sh", "ash", "bash", "dash", "ksh", "ksh93", "mksh", "posh", "rbash", "yash", "zsh", "$SHELL", "$BASH"];

/// Programs that run the rest of their arguments as a command.
const WRAPPERS: &[&str] = &[
    "apptainer",
    "builtin",
    "busybox",
    "chroot",
    "chrt",
    "command",
    "conda",
    "doas",
    "docker",
    "env",
    "exec",
    "flock",
    "ionice",
    "kubectl",
    "nice",
    "nohup",
    "numactl",
    "podman",
    "runuser",
    "setsid",
    "singularity",
    "srun",
    "sshpass",
    "stdbuf",
    "sudo",
    "taskset",
    "time",
    "timeout",
    "xargs",
];

/// Interpreters, each with the letters of the options that take code, and the letters of those that take a value.
const INTERPRETERS: &[(&str, &str, &str)] = &[
    ("python", "c", "WX"),
    ("perl", "eE", "I"),
    ("ruby", "e", "Ir"),
    ("node", "ep", "r"),
    ("php", "r", "d"),
    ("lua", "e", "l"),
    ("julia", "eE", "t"),
    ("Rscript", "e", ""),
    ("osascript", "e", "l"),
    ("csh", "c", ""),
    ("tcsh", "c", ""),
    ("fish", "c", ""),
    ("pwsh", "c", ""),
];

/// Programs that give the value of `-c` or `--command` to a shell.
const SHELL_CALLERS: &[&str] = &["npx", "runuser", "script", "sg", "su"];

const AS_NAME: &str = "can stand in a command's arguments, but not in its name; for a shell, write sh -c 'COMMAND {}'";
const AS_COMMAND_LINE: &str = "would become part of a command line that is parsed again; \
    name the shell yourself, as in flock FILE sh -c 'COMMAND {}', or pass it in a variable, as in env INPUT={} COMMAND";
const AS_EXPANDED: &str = "would have its $ signs expanded on the way to the command; \
    use sudo without -i or -s, and systemd-run with --expand-environment=no";
const AS_REMOTE_CODE: &str = "would become code in the remote shell; \
    send it as data, as in sh -c 'printf \"%s\\0\" {} | ssh HOST xargs -0 COMMAND'";
const AS_AWK: &str = "would become code in awk's program; \
    write env INPUT={} awk '... ENVIRON[\"INPUT\"] ...', or put a space in braces that are awk's own";
const AS_JQ: &str = "would become code in jq's filter; \
    write jq --arg input {} '... $input ...', or put a space in braces that are jq's own";
const AS_INTERPRETED: &str = "would become code in the interpreter's program; \
    pass it as an argument after the code, or put a space in braces that are the program's own";

/// The role of each word of a command, of which the first is its name.
pub fn roles(words: &[impl AsRef<[u8]>]) -> Vec<Role> {
    let words = Vec::from_iter(words.iter().map(|word| String::from_utf8_lossy(word.as_ref())));
    let words = Vec::from_iter(words.iter().map(|word| &**word));
    let mut roles = vec![Role::Value; words.len()];
    let is_wrapped = words.first().is_some_and(|first| WRAPPERS.contains(&name(first)));
    for (index, word) in words.iter().enumerate() {
        let (arguments, rest) = (&words[index + 1..], &mut roles[index + 1..]);
        mark_by_option(name(word), arguments, rest);
        // Elsewhere these names are likely to be plain words, as in `apt install jq {}`.
        if index == 0 || is_wrapped {
            mark_by_position(name(word), arguments, rest);
        }
    }
    // No list has every shell, so several words after `-c` are taken for code whatever the program is.
    for index in 1..words.len() {
        let is_after_option = matches!(words[index - 1], "-c" | "-ec" | "-lc" | "--command" | "--run")
            || words[index].starts_with("--command=");
        if is_after_option && roles[index] == Role::Value && words[index].contains(char::is_whitespace) {
            roles[index] = Role::Code(AS_COMMAND_LINE);
        }
    }
    roles.iter_mut().take(1).for_each(|first| *first = Role::Code(AS_NAME));
    roles
}

/// Whether the command is a shell or an interpreter that has no operand, and so takes its code from standard input.
pub fn reads_code(words: &[impl AsRef<[u8]>]) -> bool {
    let words = Vec::from_iter(words.iter().map(|word| String::from_utf8_lossy(word.as_ref())));
    let words = Vec::from_iter(words.iter().map(|word| &**word));
    let is_wrapped = words.first().is_some_and(|first| WRAPPERS.contains(&name(first)));
    words.iter().enumerate().take(if is_wrapped { usize::MAX } else { 1 }).any(|(index, word)| {
        let (program, arguments) = (name(word), &words[index + 1..]);
        let has_only_options = arguments.iter().all(|argument| argument.starts_with('-') && argument.len() <= 3);
        match program {
            "ssh" => ssh_command(arguments).is_none_or(|at| reads_code(&arguments[at..])),
            _ if POSIX_SHELLS.contains(&program) => has_only_options || arguments.contains(&"-s"),
            _ => interpreter(program).is_some() && has_only_options,
        }
    })
}

fn name(word: &str) -> &str {
    &word[word.len() - base_name(word.as_bytes()).len()..]
}

/// Finds an interpreter also under a name with a version, such as `python3.12`.
fn interpreter(program: &str) -> Option<(&'static str, &'static str)> {
    let program = program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    INTERPRETERS.iter().find(|(name, ..)| *name == program).map(|&(_, code, valued)| (code, valued))
}

/// The letters of an argument such as `-lc`.
fn letters(argument: &str) -> &str {
    argument.strip_prefix('-').filter(|letters| !letters.starts_with('-')).unwrap_or_default()
}

fn mark(roles: &mut [Role], index: Option<usize>, role: Role) {
    if let Some(marked) = index.and_then(|index| roles.get_mut(index)) {
        marked.restrict(role);
    }
}

/// Marks code that an option announces.
fn mark_by_option(program: &str, arguments: &[&str], roles: &mut [Role]) {
    if POSIX_SHELLS.contains(&program) {
        mark(roles, shell_script(arguments), Role::Script);
    } else if program == "flock" {
        // Any later `-c` belongs to the command that flock runs.
        let next =
            operand(arguments, &["-w", "--wait", "--timeout", "-E", "--conflict-exit-code"], &[]).map(|at| at + 1);
        let option = next.filter(|&at| matches!(arguments.get(at), Some(&("-c" | "--command"))));
        mark(roles, option.map(|at| at + 1), Role::Code(AS_COMMAND_LINE));
    } else if SHELL_CALLERS.contains(&program) {
        let mut own = arguments.iter().take_while(|&&argument| argument != "--");
        let option = own.clone().position(|argument| letters(argument).ends_with('c') || *argument == "--command");
        mark(roles, option.map(|at| at + 1), Role::Code(AS_COMMAND_LINE));
        mark(roles, own.position(|argument| argument.starts_with("--command=")), Role::Code(AS_COMMAND_LINE));
    } else if let Some((code, valued)) = interpreter(program) {
        let mut at = 0;
        while let Some(&argument) = arguments.get(at).filter(|argument| argument.starts_with('-') && **argument != "--")
        {
            let option = letters(argument);
            let is_long = matches!(argument, "--eval" | "--print" | "--command" | "-Command");
            if is_long || (option.ends_with(|c| code.contains(c)) && option.len() <= 5) {
                at += 1;
                mark(roles, Some(at), Role::Program(AS_INTERPRETED));
            } else if option.starts_with(|c| code.contains(c)) || argument.starts_with("--eval=") {
                mark(roles, Some(at), Role::Program(AS_INTERPRETED));
            } else if option.len() == 1 && valued.contains(option) {
                at += 1;
            }
            at += 1;
        }
    }
}

/// Marks code that is an operand.
fn mark_by_position(program: &str, arguments: &[&str], roles: &mut [Role]) {
    let mut mark_from = |start: Option<usize>, role| {
        roles.iter_mut().skip(start.unwrap_or(usize::MAX)).for_each(|it| it.restrict(role))
    };
    let mut options = arguments.iter().take_while(|argument| argument.starts_with('-'));
    match program {
        "grep" | "egrep" | "zgrep" | "rg" | "sed" => mark_from(Some(0), Role::Pattern),
        "ssh" => mark_from(ssh_command(arguments), Role::Code(AS_REMOTE_CODE)),
        "eval" | "hyperfine" | "parallel" | "tmux" | "watch" => mark_from(Some(0), Role::Code(AS_COMMAND_LINE)),
        // These two expand `$NAME` in the arguments that they pass on.
        "sudo" => {
            let own = &arguments[..operand(arguments, &["-u", "-g", "-C", "-D", "-p"], &[]).unwrap_or(arguments.len())];
            let is_shell = |it: &&str| letters(it).contains(['i', 's']) || matches!(*it, "--login" | "--shell");
            mark_from(own.iter().any(is_shell).then_some(own.len()), Role::Code(AS_EXPANDED));
        }
        "systemd-run" if !arguments.contains(&"--expand-environment=no") && !arguments.contains(&"--scope") => {
            mark_from(Some(0), Role::Code(AS_EXPANDED));
        }
        "env" => {
            let split = options.position(|it| letters(it).starts_with('S') || it.starts_with("--split-string"));
            let is_apart = |at: usize| matches!(arguments[at], "-S" | "--split-string");
            mark(roles, split.map(|at| at + usize::from(is_apart(at))), Role::Code(AS_COMMAND_LINE));
        }
        "awk" | "gawk" | "mawk" | "nawk" if !arguments.contains(&"-f") => {
            mark(roles, operand(arguments, &["-F", "-v", "-i"], &[]), Role::Program(AS_AWK));
        }
        "jq" | "gojq" | "jaq" if !arguments.contains(&"-f") && !arguments.contains(&"--from-file") => {
            let filter = operand(arguments, &["--indent", "-L"], &["--arg", "--argjson", "--slurpfile", "--rawfile"]);
            mark(roles, filter, Role::Program(AS_JQ));
        }
        _ => {}
    }
}

/// The position of the first argument that is neither an option nor one of an option's values.
fn operand(arguments: &[&str], with_one_value: &[&str], with_two_values: &[&str]) -> Option<usize> {
    let mut at = 0;
    while arguments.get(at)?.starts_with('-') {
        at += 1
            + usize::from(with_one_value.contains(&arguments[at]))
            + 2 * usize::from(with_two_values.contains(&arguments[at]));
    }
    Some(at)
}

/// The position of the first word of the remote command. Options may stand both before and after the host.
fn ssh_command(arguments: &[&str]) -> Option<usize> {
    let (mut at, mut has_host) = (0, false);
    loop {
        let (argument, option) = (arguments.get(at)?, letters(arguments.get(at)?));
        if argument.starts_with('-') {
            let valued = option.find(|c| "BbcDEeFIiJLlmOoPpQRSWw".contains(c));
            at += usize::from(valued.is_some_and(|letter| letter + 1 == option.len()));
        } else if std::mem::replace(&mut has_host, true) {
            return Some(at);
        }
        at += 1;
    }
}

/// The position of the first operand among a shell's arguments, if `-c` precedes it.
fn shell_script(arguments: &[&str]) -> Option<usize> {
    let (mut has_c, mut arguments) = (false, arguments.iter().enumerate());
    loop {
        match arguments.next().map(|(index, argument)| (index, argument.as_bytes()))? {
            (_, b"--rcfile" | b"--init-file") => _ = arguments.next(),
            (_, [b'-', b'-', name @ ..]) => has_c |= name == b"command",
            (_, [b'-' | b'+', letters @ ..]) if letters.iter().all(u8::is_ascii_alphabetic) => {
                has_c |= letters.contains(&b'c');
                // As in `-o pipefail`, each of these letters takes the next argument.
                letters.iter().filter(|letter| b"oO".contains(letter)).for_each(|_| _ = arguments.next());
            }
            (index, _) => return has_c.then_some(index),
        }
    }
}
