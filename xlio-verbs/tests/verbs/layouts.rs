//! The compiler checks the Rust structures against the numbers in the bindings. This checks those
//! numbers against what the C compiler makes of the installed headers.

use std::fmt::Write as _;
use std::io::Write;
use std::process::{Command, Stdio};

#[test]
#[cfg(target_arch = "x86_64")]
fn offsets_are_the_c_compilers() {
    let bindings = include_str!("../../src/sys/bindings.rs");
    let mut source = format!(
        "#include <stddef.h>\n{}",
        include_str!("../../src/sys/headers.h")
    );
    let mut checked = 0;
    for assertion in bindings.split("[\"Offset of field: ").skip(1) {
        let (name, rest) = assertion.split_once('"').unwrap();
        let (structure, field) = name.split_once("::").unwrap();
        let offset = rest
            .split_once("usize")
            .unwrap()
            .0
            .rsplit(' ')
            .next()
            .unwrap();
        // Anonymous members have no name in C, and the context's table grows at its front.
        if name.contains("bindgen") || !bindings.contains(&format!("pub struct {structure} {{")) {
            continue;
        }
        let field = if matches!(field, "type_" | "priv_") {
            field.trim_end_matches('_')
        } else {
            field
        };
        let check = match structure {
            "verbs_context" => format!(
                "sizeof(struct verbs_context) - offsetof(struct verbs_context, {field}) == {} - {offset}",
                bindings
                    .split_once("size_of::<verbs_context>() - ")
                    .unwrap()
                    .1
                    .split_once("usize")
                    .unwrap()
                    .0
            ),
            _ => format!("offsetof(struct {structure}, {field}) == {offset}"),
        };
        writeln!(source, "_Static_assert({check}, \"{name}\");").unwrap();
        checked += 1;
    }
    assert!(checked > 500, "only {checked} fields were found");
    let mut cc = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    cc.stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    assert!(cc.wait().unwrap().success());
}
