//! libfabric unloads its providers at exit, when a domain that the program never closed still has
//! its progress thread running in our code.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
