//! Imports run one way, between the library's folders and between the files of any folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The files and folders of `src`, from the bottom up. Each may import only from those before it.
const LAYERS: &str = "error time random host thread parts bounds backoff db wake task store holder broker schema enqueue lease \
                      settle upkeep claim admin limits parse group schedule metrics worker steps testing local runs web";

/// From this layer on, code may use the crate's public names, such as `crate::Broker`, as a user does.
const FIRST_USER: &str = "local";

type Module = Vec<String>;

fn level_of(name: &str) -> Option<usize> {
    LAYERS.split_whitespace().position(|layer| layer == name)
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| rust_files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then_some(path)),
    }
}

/// Whether a line of `module`, such as `["claim", "fetch"]`, names something above that module's folder.
fn looks_up(module: &[&str], line: &str) -> bool {
    let own = level_of(module[0]).unwrap_or_else(|| panic!("give src/{} its place in LAYERS", module[0]));
    let code = line.split("//").next().unwrap();
    let is_above = |path: &str| {
        let name = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
        level_of(name).or(level_of(FIRST_USER)).unwrap() > own
    };
    let climbs_to_root = code.starts_with(&format!("use {}", "super::".repeat(module.len())));
    climbs_to_root || code.split("crate::").skip(1).any(is_above)
}

/// Each source file's module, such as `["claim", "fetch"]`, with its text.
fn modules() -> Vec<(Module, String)> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let parts = path.iter().map(|part| part.to_str().unwrap().to_owned());
        (
            parts.filter(|part| !["mod", "lib", "main"].contains(&&**part)).collect(),
            std::fs::read_to_string(file).unwrap(),
        )
    };
    rust_files(source.clone()).into_iter().map(read).collect()
}

#[test]
fn no_folder_imports_from_one_above_it() {
    assert!(looks_up(&["store"], "use crate::claim::Demand;") && looks_up(&["store"], "use super::Broker;"));
    let mut upward = Vec::new();
    for (module, text) in modules().iter().filter(|(module, _)| module.first().is_some_and(|top| top != "bin")) {
        let module = Vec::from_iter(module.iter().map(String::as_str));
        upward.extend(text.lines().filter(|line| looks_up(&module, line)).map(|line| format!("{module:?}: {line}")));
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

/// The paths from `crate` or `super` in the text of `module`, made absolute. Its comments and unit tests are left out.
fn paths_in(module: &[String], text: &str) -> Vec<Module> {
    let lines = text.split("\nmod tests {").next().unwrap().lines().map(|line| line.split("//").next().unwrap());
    let code = Vec::from_iter(lines).join(" ").replace("::", " ");
    let root = &module[..if module.first().is_some_and(|top| top == "bin") { 2 } else { 0 }];
    let (mut paths, mut open_braces, mut path) = (Vec::new(), Vec::<Option<Module>>::new(), None::<Module>);
    for piece in code.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
        let name = piece.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
        match name {
            "" => {}
            "crate" => path = Some(root.to_vec()),
            "super" => _ = path.get_or_insert_with(|| module.to_vec()).pop(),
            _ => path.iter_mut().for_each(|path| path.push(name.into())),
        }
        match &piece[name.len()..] {
            " " => {}
            "{" => open_braces.push(path.clone()),
            "," => paths.extend(std::mem::replace(&mut path, open_braces.last().cloned().flatten())),
            end => {
                paths.extend(path.take());
                open_braces.pop_if(|_| end == "}");
            }
        }
    }
    paths
}

/// The files and folders that import from a sibling which, perhaps through others, imports from them.
fn in_circles(modules: &[(Module, String)]) -> Vec<String> {
    let mut imports = BTreeMap::<Module, BTreeSet<Module>>::new();
    for (module, text) in modules {
        for path in paths_in(module, text) {
            if let Some(fork) = module.iter().zip(&path).position(|(own, other)| own != other) {
                imports.entry(module[..=fork].to_vec()).or_default().insert(path[..=fork].to_vec());
            }
        }
    }
    let reaches_itself = |start: &&Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(imports.get(module).into_iter().flatten().filter(|&other| seen.insert(other)));
        }
        seen.contains(start)
    };
    imports.keys().filter(reaches_itself).map(|module| module.join("/")).collect()
}

#[test]
fn no_files_import_from_each_other_in_a_circle() {
    let example = [
        ("x/a", "use super::{d, b::{self, B}};"),
        ("x/b/inner", "use crate::x::{\n    c,\n};"),
        ("x/c", "fn f() { super::a::g() }"),
        ("x/d", "// super::a\nuse crate::y;"),
    ];
    let example = example.map(|(path, text)| (path.split('/').map(String::from).collect(), text.into()));
    assert_eq!(in_circles(&example), ["x/a", "x/b", "x/c"]);

    let mut circles = in_circles(&modules());
    // The registry and its two kinds of subscriber are one mechanism, which calls both ways.
    circles.retain(|module| !module.starts_with("wake/"));
    assert!(circles.is_empty(), "{circles:#?}");
}
