//! Keeps the files that variables name the same for a child that starts in another directory.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PATHS: [&str; 5] = [
    "XLIO_CONFIG_FILE=",
    "XLIO_CAPTURE=",
    "XLIO_LOG_FILE=",
    "XLIO_STATS_FILE=",
    "XLIO_REPORT_FILE=",
];

unsafe extern "C" {
    static environ: *mut *mut c_char;
}

#[used]
#[unsafe(link_section = ".init_array")]
static ANCHOR: extern "C" fn() = anchor_paths;

/// Entries are replaced in place, because a shell has a `setenv` of its own that does not work yet.
extern "C" fn anchor_paths() {
    // SAFETY: `environ` is null, or a writable list of strings that ends with null. A replacement
    // lives for ever.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            if let Some(anchored) = anchored(CStr::from_ptr(*entry).to_bytes()) {
                *entry = anchored.into_raw();
            }
            entry = entry.add(1);
        }
    }
}

fn anchored(entry: &[u8]) -> Option<CString> {
    let name = PATHS
        .iter()
        .find(|name| entry.starts_with(name.as_bytes()))?;
    let path =
        Some(Path::new(OsStr::from_bytes(&entry[name.len()..]))).filter(|it| it.is_relative())?;
    let path = std::path::absolute(path).ok()?;
    CString::new([name.as_bytes(), path.as_os_str().as_bytes()].concat()).ok()
}
