//! Prints what libfabric learns when it loads the provider.

fn main() {
    // SAFETY: the entry point returns a static description, whose name is a C string.
    let (name, api) = unsafe {
        let provider = &*xlio_fi::fi_prov_ini();
        (std::ffi::CStr::from_ptr(provider.name), provider.fi_version)
    };
    println!(
        "{name:?} serves libfabric up to {}.{}",
        api >> 16,
        api & 0xffff
    );
}
