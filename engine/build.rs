//! Lists the files of `src/model/families`, so that adding a family means adding a file.

use std::path::PathBuf;
use std::{env, fs, io};

const FAMILIES: &str = "src/model/families";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FAMILIES}");
    let entries = fs::read_dir(env::current_dir()?.join(FAMILIES))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let (mut modules, mut list) = (String::new(), String::new());
    for path in paths {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".rs"));
        // Editors leave hidden files beside those that are open.
        if let Some(name) = name.filter(|name| !name.starts_with('.')) {
            modules += &format!("#[path = {path:?}]\nmod {name};\n");
            list += &format!("{name}::FAMILY, ");
        }
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("families.rs");
    fs::write(out, format!("{modules}pub(super) const ALL: &[super::family::Family] = &[{list}];\n"))
}
