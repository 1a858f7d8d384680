//! Imports between the library's folders run one way.

use std::path::{Path, PathBuf};

/// The files and folders of `src`, from the bottom up. Each may import only from those before it.
const LAYERS: &str = "error time random host thread parts bounds backoff db wake task store holder broker schema enqueue lease \
                      settle upkeep claim admin limits parse group schedule metrics worker steps testing local runs web";

/// From this layer on, code may use the crate's public names, such as `crate::Broker`, as a user does.
const FIRST_USER: &str = "local";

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

#[test]
fn no_folder_imports_from_one_above_it() {
    assert!(looks_up(&["store"], "use crate::claim::Demand;") && looks_up(&["store"], "use super::Broker;"));
    let (source, mut upward) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    for file in rust_files(source.clone()) {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let module = Vec::from_iter(path.iter().map(|part| part.to_str().unwrap()).filter(|&part| part != "mod"));
        if !["lib", "bin"].contains(&module[0]) {
            let text = std::fs::read_to_string(&file).unwrap();
            upward.extend(text.lines().filter(|line| looks_up(&module, line)).map(|line| format!("{path:?}: {line}")));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}
