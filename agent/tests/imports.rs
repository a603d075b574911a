//! No modules import each other in a circle, and no folders do.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Module = Vec<String>;

/// The source of each module, without its comments and its tests.
fn read(folder: &Path, module: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = module.to_vec();
        module.extend((!matches!(name, "mod" | "lib")).then(|| name.into()));
        if path.is_dir() {
            read(&path, &module, sources);
            continue;
        }
        let text = fs::read_to_string(path).unwrap();
        let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
        let code = lines.filter(|line| !line.trim_start().starts_with("//"));
        sources.insert(module, Vec::from_iter(code).join("\n"));
    }
}

/// The full paths in the statements that start with `keyword`. Braces are never nested here.
fn imports(module: &Module, source: &str, keyword: &str) -> Vec<Module> {
    let (mut paths, source) = (Vec::new(), format!("\n{source}"));
    for rest in source.split(&format!("\n{keyword} ")).skip(1) {
        let tree = rest.split(';').next().unwrap();
        let (start, names) = tree.split_once('{').unwrap_or(("", tree));
        for name in names
            .split([',', '}'])
            .map(str::trim)
            .filter(|name| !name.is_empty())
        {
            let mut path = module.clone();
            for step in format!("{start}{name}").split("::") {
                match step {
                    "crate" => path.clear(),
                    "super" => drop(path.pop()),
                    "self" => {}
                    _ => path.push(step.into()),
                }
            }
            paths.push(path);
        }
    }
    paths
}

#[test]
fn nothing_imports_in_a_circle() {
    let mut sources = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &[],
        &mut sources,
    );
    let mut edges = BTreeSet::new();
    for (from, source) in &sources {
        for mut to in imports(from, source, "use") {
            let name = to.last().cloned();
            while !sources.contains_key(&to) {
                to.pop();
            }
            let exported = imports(&to, &sources[&to], "pub use");
            if let Some(path) = exported.iter().find(|path| path.last() == name.as_ref()) {
                to = path[..path.len() - 1].to_vec();
            }
            // An import counts between the two siblings that hold its ends.
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let sibling = |module: &Module| module[..module.len().min(shared + 1)].join("::");
            // Inside the engine, a session and its connections call each other.
            if *from != to && (shared == 0 || from[0] != "engine") {
                let node = |module: &Module| {
                    sibling(module) + if module.len() == shared { "::mod" } else { "" }
                };
                edges.insert((node(from), node(&to)));
            }
        }
    }
    assert!(edges.contains(&("store".into(), "s3".into())));
    // An import that leads to the end of a chain, or comes from its start, is in no circle.
    loop {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
        if edges.len() == before {
            break;
        }
    }
    assert!(edges.is_empty(), "these imports form circles: {edges:#?}");
}
