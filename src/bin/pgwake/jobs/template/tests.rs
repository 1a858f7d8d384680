//! Templates against real shells.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use super::*;

/// It creates the file `owned` wherever it is run as code, also in bash's arithmetic.
const HOSTILE: &str = "a[$(>owned)]'\"`>owned`\\;\u{e9}{}$x";

fn template(command: &[&str], columns: Columns) -> Result<Template> {
    Template::appending(&Vec::from_iter(command.iter().map(OsString::from)), columns)
}

fn fill(template: &Template, input: impl AsRef<[u8]>) -> Vec<String> {
    let line = template.fill(Job { input: input.as_ref(), number: 7, slot: 2 }).unwrap();
    line.words.into_iter().map(|word| word.into_string().unwrap()).collect()
}

fn run(words: &[impl AsRef<std::ffi::OsStr>], directory: &Path) -> Output {
    Command::new(&words[0]).args(&words[1..]).current_dir(directory).stdin(Stdio::null()).output().unwrap()
}

/// What `script` prints for `input`, which must be the same in dash and bash.
fn printed(script: &str, columns: Columns, input: impl AsRef<[u8]>) -> String {
    let directory = tempfile::tempdir().unwrap();
    let [dash, bash] = ["dash", "bash"].map(|shell| {
        let template = template(&["env", "-i", shell, "-c", script], columns).expect(script);
        String::from_utf8(run(&fill(&template, &input), directory.path()).stdout).unwrap()
    });
    assert_eq!(dash, bash, "{script}");
    dash
}

#[test]
fn a_script_gets_the_value_however_it_is_quoted() {
    let input = format!("  * {HOSTILE}\n-n");
    for (script, expected) in [
        ("printf '<%s>' {} \"{}\" '{}' x{}y 'x{}y' \"x{}y\"", "<V><V><V><xVy><xVy><xVy>"),
        ("# it's {}\nf() { printf %s {}; }; set -- a; f b", "V"),
        ("cat <<END\nHere's values ('{}'), \"{}\"\nEND\nprintf %s {}", "Here's values ('V'), \"V\"\nV"),
        ("cat <<-'END' <<B\n\tit's\n\tEND\n$(printf %s '{}')\nB", "V\n"),
        ("x={}; case {} in \"$x\") printf %s \"`printf %s {}`\";; esac", "V"),
        ("printf %s $# \\{} {#} $(( {%} - 1 )) ${x:-{%}} {}", "0{}712V"),
        ("echo {%}>out; cat out; cat <<'END'\n{#}\nEND", "2\n7\n"),
        ("printf %s \"$1\"", "V"),
        ("printf %s \"$0\"", "V"),
    ] {
        assert_eq!(printed(script, Columns::One, &input), expected.replace('V', &input), "{script}");
    }
    let own_arguments = template(&["sh", "-c", "printf '<%s>' \"$0\" \"$@\" {/}", "name", "a", "{}"], Columns::One);
    assert_eq!(run(&fill(&own_arguments.unwrap(), "b/c"), "/".as_ref()).stdout, b"<name><a><b/c><c>");
}

#[test]
fn several_values_are_several_words_only_where_the_placeholder_is_a_whole_argument() {
    let input = row::encode(&[], ["a b", ""]);
    let script = "x={}; printf '<%s>' {} '{}' in/{} \"$x\" {2}{1}";
    assert_eq!(printed(script, Columns::Numbered, &input), "<a b><><a b><><in/a b ><a b ><a b>");
    assert_eq!(
        fill(&template(&["rm", "{}", "in/{}"], Columns::Numbered).unwrap(), &input),
        ["rm", "a b", "", "in/a b "]
    );
}

#[test]
fn an_input_that_would_be_code_is_refused_with_the_safe_form() {
    let refusal = |command: &[&str]| {
        let error = template(command, Columns::One).err().unwrap_or_else(|| panic!("{command:?} is accepted"));
        assert!(error.is::<Usage<String>>(), "{command:?}");
        format!("{error:#}")
    };
    for (script, advice) in [
        ("{}", "not in its name"),
        ("cd /; if {}; then :; fi", "not in its name"),
        ("printf $'{}\\t'", "input={}"),
        ("echo ${x:-{}} {}", "input={}"),
        ("echo \"dir\\{}\"", "input={}"),
        ("echo >&{}", "input={}"),
        ("cat <<'END'\n{}\nEND", "without quotes"),
        ("[[ a && {} -gt 5 ]]", "[ {} -gt 5 ]"),
        ("echo $(( {} + 1 ))", "expr"),
        ("for ((i = {}; ; )); do :; done", "expr"),
        ("let x={}", "expr"),
        ("a=(x [{}]=1)", "expr"),
        ("a[{}]=1", "{}"),
        ("a[1 + {}]=1", "\"$1\""),
        ("declare -i x={}", "name={}"),
        ("printf -v {} x", "name={}"),
        ("test -v {}", "name={}"),
        ("x=1 command read {}", "name={}"),
        ("for i in {1..{}}; do :; done", "seq"),
        ("eval \"$(echo {})\"", "input={}"),
        ("trap 'rm {}' EXIT", "input={}"),
        ("2>log sudo sh -c 'rm {}'", "inner shell"),
        ("echo rm {} | sh", "feeds code"),
        ("ssh host <<END\nrm {}\nEND", "feeds code"),
        ("python3 - <<END\nprint('{}')\nEND", "feeds code"),
        ("echo $(case a in a) echo {};; esac)", "\"$1\""),
        ("echo $'it\\'s' {}", "\"$1\""),
        ("echo {2}", "--csv"),
        (&format!("{}echo {{}}", "$(".repeat(50_000)), "\"$1\""),
    ] {
        let refusal = refusal(&["bash", "-c", script]);
        assert!(refusal.contains(advice), "{script}: {refusal}");
    }
    for (command, advice) in [
        (&["./{}"][..], "not in its name"),
        (&["sh", "-c"], "last argument"),
        (&["flock", "-w", "5", "FILE", "-c", "{}"], "flock FILE sh -c"),
        (&["flock", "FILE", "-c", "echo {}"], "flock FILE sh -c"),
        (&["su", "ann", "--command=./{}"], "name the shell"),
        (&["unheard-of-shell", "-c", "echo {}"], "name the shell"),
        (&["nix-shell", "--run", "echo {}"], "name the shell"),
        (&["tmux", "new", "-d", "echo {}"], "name the shell"),
        (&["env", "-S", "echo {}"], "name the shell"),
        (&["timeout", "5", "ssh", "-p", "22", "host", "gzip"], "xargs -0"),
        (&["nice", "ssh", "host", "grep", "{}"], "xargs -0"),
        (&["ssh", "host", "sh", "-c", "gzip {}"], "xargs -0"),
        (&["sudo", "-u", "ann", "-i", "gzip"], "without -i"),
        (&["fish", "-c", "x{}"], "after the code"),
        (&["python3.12", "-uc", "print('{}')"], "after the code"),
        (&["perl", "-ne", "print {}"], "after the code"),
        (&["awk", "-F", ",", "NR == {}"], "ENVIRON"),
        (&["jq", "-r", ".a // {}", "{}"], "--arg"),
        (&["echo", "{= s/a/b/ =}"], "GNU parallel"),
        (&["echo", "{-1}"], "GNU parallel"),
        (&["echo", "{..}"], "GNU parallel"),
        (&["echo", "{+/}"], "GNU parallel"),
        (&["echo", "{##}"], "GNU parallel"),
        (&["echo", "{%.txt}"], "GNU parallel"),
        (&["echo", "::::", "file"], "--file"),
    ] {
        let refusal = refusal(command);
        assert!(refusal.contains(advice), "{command:?}: {refusal}");
    }
}

#[test]
fn braces_and_options_of_the_command_stay_as_they_are() {
    for command in [
        &["awk", "/a{2}/ {print $1} {1}"][..],
        &["jq", "--arg", "a", "b", "{name, a: {b: 1}} | {name} | { }"],
        &["grep", "-c", "a b", "-E", "[0-9]{3}"],
        &["sed", "-E", "s/a{2}/b/"],
        &["echo", "${1}", "${#}", "{a,b}", "{1..5}", "{,.bak}", "{\"a\": 1}", "{name}", "%{http_code}", "{{.}}"],
        &["git", "show", "HEAD@{1}", "stash@{0}"],
        &["python3", "-c", "print('{0} {1}'.format(1, 2))"],
        &["python3", "train.py", "-c"],
        &["flock", "FILE", "gzip", "-c"],
        &["apt", "install", "jq"],
        &["ssh", "-p", "22"],
        &["sh", "-c", "echo ${1} ${#} '${2}'; { echo; }", "sh"],
    ] {
        let template = template(command, Columns::One).unwrap_or_else(|error| panic!("{command:?}: {error:#}"));
        assert_eq!(fill(&template, "V"), [command, &["V"]].concat());
    }
}

/// A script that prints its placeholders from a random nest of quotes, substitutions and here-documents.
fn nested_script(rng: &mut fastrand::Rng, depth: u32) -> String {
    let inner =
        |rng: &mut fastrand::Rng| if depth == 0 { "printf %s {}".into() } else { nested_script(rng, depth - 1) };
    let noise = rng
        .choice(["", "\\'", "\"'\"", "'\"'", "\\\\", "${y:-\"a b\"}", "$((1 << 2))", "a#b", "\")\"", "\\\n"])
        .unwrap();
    match rng.u8(..12) {
        0 => format!("printf '<%s>' {noise}{{}} '{{}}'{noise} \"{{}}\""),
        1 => format!("printf '<%s>' \"$( {}\n)\"{noise}", inner(rng)),
        2 => format!("x={noise}$( {}\n); printf %s \"$x\"", inner(rng)),
        3 => format!("cat <<E{depth}\nit's \"{{}}\" '{{}}' $( {}\n)\nE{depth}\n:", inner(rng)),
        4 => format!("cat <<'E{depth}'\n{noise} ' $(\nE{depth}\n{}", inner(rng)),
        5 => format!("# it's \"{noise}\n{}", inner(rng)),
        6 => format!("f{depth}() {{ {}\n}}; f{depth} a", inner(rng)),
        7 => format!("case {{}} in a) ;; *) {}\n;; esac", inner(rng)),
        8 => format!("for x in {{}} {noise}; do printf %s \"$x\"; {}\ndone", inner(rng)),
        9 => format!("( {}\n) | cat; {}", inner(rng), inner(rng)),
        10 => format!("printf %s \"`printf %s '{{}}' \"{{}}\"`\"; {}", inner(rng)),
        _ => format!("if [ {{}} != {noise}a ]; then {}\nfi", inner(rng)),
    }
}

/// A script of random pieces of syntax, most of which is odd or wrong.
fn jumbled_script(rng: &mut fastrand::Rng) -> String {
    let pieces = "{}|{}|{}|{}| | |'|'|\"|\"|\\|\n|;|#|$|$'|$(|)|(|`|${x:-|}|$((|))|((|[[ | ]]| -gt |[|]|=|x|\
                  <<E\n|<<'E'\n|\nE\n|<<<|cat |printf %s |printf %s |eval |let |&&|$[|case x in x) |;; esac";
    let pieces = Vec::from_iter(pieces.split('|'));
    let start = rng.choice(["printf '<%s>' ", "printf '<%s>' {}", "cat ", ""]).unwrap();
    String::from_iter([start].into_iter().chain((0..rng.usize(2..9)).map(|_| pieces[rng.usize(..pieces.len())])))
}

/// The oracle is the shell itself, on the script with a harmless word in place of each placeholder.
/// `FUZZ_SCRIPTS` sets how many scripts are tried.
#[test]
fn any_script_is_refused_or_gets_exactly_its_input() {
    const HARMLESS: &str = "%V%";
    let count = std::env::var("FUZZ_SCRIPTS").map_or(1500, |count| count.parse().unwrap());
    let (mut rng, directory, mut compared) = (fastrand::Rng::with_seed(1), tempfile::tempdir().unwrap(), 0);
    for round in 0..count {
        let is_nested = round % 10 == 0;
        let script = if is_nested { nested_script(&mut rng, 2) } else { jumbled_script(&mut rng) };
        // A substitution without quotes splits its output, as the script's author asked.
        let may_split = !is_nested && (script.contains("$(") || script.contains('`'));
        let input = if may_split { HOSTILE.into() } else { format!(" * {HOSTILE}\t\n.") };
        for shell in ["dash", "bash"] {
            let template = Template::new(&[shell.into(), "-c".into(), script.clone().into()], Columns::One);
            let Some(template) = template.ok().filter(|template| template.placeholders().next().is_some()) else {
                break;
            };
            let output = run(&fill(&template, &input), directory.path());
            assert!(!directory.path().join("owned").exists(), "{shell} ran the input in {script:?}");
            let expected = run(&[shell, "-c", &script.replace("{}", HARMLESS)], directory.path());
            // An escaped placeholder is meant to stay text, and `$$` differs between any two shells.
            if expected.status.success()
                && expected.stderr.is_empty()
                && !script.contains("\\{}")
                && !script.contains("$$")
            {
                let expected = String::from_utf8_lossy(&expected.stdout).replace(HARMLESS, &input);
                assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{shell} on {script:?}");
                compared += 1;
            }
        }
    }
    assert!(compared > count / 5, "only {compared} outputs were compared");
}
