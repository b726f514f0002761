//! The files of a crate import each other without circles, so that they can be read from the bottom up.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::harness::ROOT;

/// The segments of a path from the crate's root.
type ItemPath = Vec<String>;

#[derive(Default)]
struct File {
    /// What it imports from its own crate, apart from its re-exports.
    imports: Vec<ItemPath>,
    /// What it re-exports, by the name that it gives each.
    exports: BTreeMap<String, ItemPath>,
}

/// A crate's files, by the paths of their modules.
struct Crate(BTreeMap<ItemPath, File>);

impl Crate {
    fn read(folder: &Path) -> Self {
        let mut sources = Vec::new();
        collect_sources(folder, &[], &mut sources);
        Self::parse(sources)
    }

    fn parse(sources: Vec<(ItemPath, String)>) -> Self {
        let modules: BTreeSet<_> = sources.iter().map(|(module, _)| module.clone()).collect();
        let mut files = BTreeMap::new();
        for (module, text) in sources {
            let mut file = File::default();
            for (is_export, tree) in use_statements(&text) {
                for leaf in leaves(tree) {
                    let (path, alias) = leaf.split_once(" as ").unwrap_or((&leaf, ""));
                    let Some(path) = absolute(&module, path, &modules) else {
                        continue;
                    };
                    // Re-exporting a child is no dependence on it. Any other re-export is.
                    if !(is_export && path.starts_with(&module)) {
                        file.imports.push(path.clone());
                    }
                    if is_export && let Some(name) = path.last() {
                        let name = if alias.is_empty() { name } else { alias };
                        file.exports.insert(name.to_owned(), path.clone());
                    }
                }
            }
            files.insert(module, file);
        }
        Self(files)
    }

    /// The module whose file defines `item`.
    fn definer<'a>(&'a self, item: &'a [String]) -> &'a [String] {
        let depth = (0..=item.len())
            .rfind(|&depth| self.0.contains_key(&item[..depth]))
            .unwrap();
        let exports = &self.0[&item[..depth]].exports;
        match item.get(depth).and_then(|name| exports.get(name)) {
            Some(origin) if origin[..] != item[..=depth] => self.definer(origin),
            _ => &item[..depth],
        }
    }

    /// Some circle of imports, as "a -> b -> a".
    fn circle(&self) -> Option<String> {
        let mut cleared = BTreeSet::new();
        self.0
            .keys()
            .find_map(|module| self.search(module, &mut Vec::new(), &mut cleared))
    }

    /// A depth-first search. `trail` leads to `module`, and no circle passes through a module in `cleared`.
    fn search<'a>(
        &'a self,
        module: &'a [String],
        trail: &mut Vec<&'a [String]>,
        cleared: &mut BTreeSet<&'a [String]>,
    ) -> Option<String> {
        if let Some(start) = trail.iter().position(|&passed| passed == module) {
            let circle = trail[start..].iter().chain([&module]);
            let names: Vec<_> = circle
                .map(|module| format!("/{}", module.join("/")))
                .collect();
            return Some(names.join(" -> "));
        }
        if cleared.contains(module) {
            return None;
        }
        trail.push(module);
        let imported = self.0[module].imports.iter().map(|item| self.definer(item));
        let circle = imported
            .filter(|&other| other != module)
            .find_map(|other| self.search(other, trail, cleared));
        trail.pop();
        cleared.insert(module);
        circle
    }
}

fn collect_sources(folder: &Path, module: &[String], sources: &mut Vec<(ItemPath, String)>) {
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let mut module = module.to_vec();
        if !["lib", "mod"].contains(&stem) {
            module.push(stem.into());
        }
        if path.is_dir() {
            collect_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push((module, std::fs::read_to_string(&path).unwrap()));
        }
    }
}

/// For each `use` that starts a line, whether it is public and what follows the keyword. The indented ones are those of
/// unit tests and of functions.
fn use_statements(text: &str) -> impl Iterator<Item = (bool, &str)> {
    let starts = [
        "\nuse ",
        "\npub use ",
        "\npub(crate) use ",
        "\npub(super) use ",
    ];
    starts.into_iter().flat_map(|start| {
        let trees = text
            .split(start)
            .skip(1)
            .map(|rest| rest.split_once(';').unwrap().0);
        trees.map(move |tree| (start.contains("pub"), tree))
    })
}

/// Expands `a::{b, c::{d, e}}` to `a::b`, `a::c::d` and `a::c::e`.
fn leaves(tree: &str) -> Vec<String> {
    let mut leaves = Vec::new();
    let mut prefixes = vec![String::new()];
    for token in tree.split_inclusive(['{', '}', ',']) {
        let name = token.trim_end_matches(['{', '}', ',']).trim();
        let path = format!("{}{name}", prefixes.last().unwrap());
        if token.ends_with('{') {
            prefixes.push(path);
            continue;
        }
        if !name.is_empty() {
            leaves.push(path);
        }
        if token.ends_with('}') {
            prefixes.pop();
        }
    }
    leaves
}

/// What `path` means in `module`, unless it leads to another crate.
fn absolute(module: &[String], path: &str, modules: &BTreeSet<ItemPath>) -> Option<ItemPath> {
    let mut absolute = module.to_vec();
    for (index, segment) in path.split("::").enumerate() {
        match segment {
            "crate" => absolute.clear(),
            "super" => absolute.truncate(absolute.len() - 1),
            "self" | "*" => {}
            name => {
                absolute.push(name.into());
                if index == 0 && !modules.contains(&absolute) {
                    return None;
                }
            }
        }
    }
    Some(absolute)
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let with_second = |second: &str| {
        let sources = [
            (vec![], "\npub use a::{First as Renamed};"),
            (vec!["a".into()], "\nuse super::{b::{self, Second}};"),
            (vec!["b".into()], second),
        ];
        Crate::parse(sources.map(|(module, text)| (module, text.into())).into()).circle()
    };
    assert_eq!(
        with_second("\nuse crate::Renamed;").unwrap(),
        "/a -> /b -> /a"
    );
    assert_eq!(with_second("\nuse other::Renamed;"), None);
}

#[test]
fn the_crates_have_no_circle() {
    for name in ["abi", "engine", "io", "transport"] {
        let source = ROOT.join("crates").join(name).join("src");
        assert_eq!(Crate::read(&source).circle(), None, "{name}");
    }
}
