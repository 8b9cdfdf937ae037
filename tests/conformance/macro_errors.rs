//! Compiles the files of `mistakes/` against the library that cargo has built for this suite.
//!
//! A comment such as `// ^ text` demands an error with that text, at the column of the caret in the
//! line above. No error may point at another line.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use libtest_mimic::Trial;

pub fn trials() -> [Trial; 2] {
    ["forms", "types"].map(|name| {
        Trial::test(format!("macro_errors_point_at_the_users_{name}"), move || {
            check(&format!("tests/conformance/mistakes/{name}.rs"));
            Ok(())
        })
    })
}

fn newest_library(folder: &Path) -> PathBuf {
    let is_it = |name: &str| name.starts_with("libverbline-") && name.ends_with(".rlib");
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let libraries = files.filter(|file| is_it(&file.file_name().to_string_lossy()));
    libraries.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap().path()
}

fn check(file: &str) {
    let (program, output) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let libraries = program.parent().unwrap();
    let compiled = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args([file, "--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args(["--error-format=short", "--cap-lints=allow"])
        .arg(format!("--out-dir={}", output.path().display()))
        .arg(format!("-Ldependency={}", libraries.display()))
        .arg(format!("--extern=verbline={}", newest_library(libraries).display()))
        .output();
    let report = String::from_utf8(compiled.unwrap().stderr).unwrap();

    let source = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap();
    let mut faulty_lines = Vec::new();
    for (line_above, line) in source.lines().enumerate() {
        let Some((indent, text)) = line.split_once("^ ") else { continue };
        let place = format!("{file}:{line_above}:{}: error", indent.len() + 1);
        let is_it = |error: &str| error.starts_with(&place) && error.contains(text);
        assert!(report.lines().any(is_it), "no {place} with {text:?} in\n{report}");
        faulty_lines.push(format!("{file}:{line_above}:"));
    }
    let is_expected = |error: &&str| faulty_lines.iter().any(|line| error.starts_with(line));
    let strays = report.lines().filter(|line| line.contains(": error") && !is_expected(line));
    assert_eq!(strays.collect::<Vec<_>>(), [""; 0]);
}
