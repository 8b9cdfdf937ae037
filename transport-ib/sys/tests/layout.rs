//! Has the C compiler confirm the size, alignment and offsets of every generated type.

use std::{fmt::Write as _, fs, mem::offset_of, path::Path, process::Command};

use libtest_mimic::{Arguments, Failed, Trial};

const HEADER: &str = "/usr/include/rdma/rdma_cma.h";

macro_rules! layouts {
    ($($kind:ident $name:ident { $($field:ident)* })*) => {
        /// C expressions, each with the value that it has in Rust.
        fn layouts() -> Vec<(String, usize)> {
            use verbline_ib_sys::{$($name),*};
            let mut facts = Vec::new();
            $(
                let c_type = stringify!($kind $name);
                facts.push((format!("sizeof({c_type})"), size_of::<$name>()));
                facts.push((format!("_Alignof({c_type})"), align_of::<$name>()));
                $(
                    // bindgen appends an underscore to Rust's keywords.
                    let field = stringify!($field).trim_end_matches('_');
                    facts.push((format!("offsetof({c_type}, {field})"), offset_of!($name, $field)));
                )*
            )*
            facts
        }
    };
}

include!("../src/generated/layouts.rs");

fn layouts_match_the_c_headers() -> Result<(), Failed> {
    let mut program = format!("#include <stddef.h>\n#include \"{HEADER}\"\n");
    for (expression, value) in layouts() {
        writeln!(program, "_Static_assert({expression} == {value}, \"{expression}\");")?;
    }
    let source = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&source, program)?;
    let compiler = Command::new("cc").arg("-fsyntax-only").arg(source.path()).output()?;
    if compiler.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&compiler.stderr).into())
    }
}

fn main() {
    let trial = Trial::test("layouts_match_the_c_headers", layouts_match_the_c_headers)
        .with_ignored_flag(!Path::new(HEADER).exists());
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}
