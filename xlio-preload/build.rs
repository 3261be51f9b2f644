//! Linker settings for `libxlio.so`.

fn main() {
    for argument in [
        "-soname=libxlio.so.3",
        // Our thread and our signal handlers outlive any `dlclose`.
        "-z,nodelete",
        // Our own calls reach our own functions, also when loaded with `dlopen`.
        "-Bsymbolic-functions",
        // Run by the dynamic linker, the library is the keeper.
        "--entry=xlio_keeper_start",
    ] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{argument}");
    }
}
