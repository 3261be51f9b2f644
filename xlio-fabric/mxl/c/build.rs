//! Linker settings for `libmxl-fabrics.so.1`.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname=libmxl-fabrics.so.1");
}
