//! The keeper's program is this library, run by the dynamic linker.
//!
//! A fresh image has none of the program's memory, and nothing else needs to be installed.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use xlio_host::keeper::{CONTROL_FD, Launch, serve};
use xlio_socket::{Backend, InterfaceName};

pub(crate) fn launch(interfaces: &[InterfaceName]) -> Option<Launch> {
    // SAFETY: always safe.
    let linker = file_of(unsafe { libc::getauxval(libc::AT_BASE) } as *const c_void)?;
    let library = file_of(launch as *const c_void)?;
    let names = interfaces.iter().filter_map(|interface| {
        let is_xdp = interface.backend == Some(Backend::Xdp);
        CString::new(interface.name.clone() + if is_xdp { ":xdp" } else { "" }).ok()
    });
    Some(Launch::new(
        linker,
        [c"xlio-keeper".into(), library]
            .into_iter()
            .chain(names)
            .collect(),
    ))
}

/// The file that an address was loaded from, by a path that survives `chdir`.
fn file_of(address: *const c_void) -> Option<CString> {
    // SAFETY: zeros are valid, and a name that `dladdr` gives lives as long as its object.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &raw mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    CString::new(
        std::path::absolute(OsStr::from_bytes(name.to_bytes()))
            .ok()?
            .into_os_string()
            .into_vec(),
    )
    .ok()
}

/// `stack` is where the process's stack began: the count of arguments, then the arguments.
pub(crate) unsafe extern "C" fn main(stack: *const usize) -> ! {
    // SAFETY: that layout is the ABI's, and `Launch` has put the control socket in its place.
    unsafe {
        if crate::real::fcntl(CONTROL_FD, libc::F_GETFD, 0) < 0 {
            crate::log::fatal(&"this is a library: run LD_PRELOAD=libxlio.so PROGRAM");
            libc::_exit(2);
        }
        // Sockets that it is passed must not take the numbers of the standard streams.
        for _ in 0..CONTROL_FD {
            libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        }
        libc::prctl(libc::PR_SET_NAME, c"xlio-keeper".as_ptr(), 0, 0, 0);
        let arguments = std::slice::from_raw_parts(stack.add(1).cast::<*const c_char>(), *stack);
        let interfaces: Vec<_> = arguments
            .iter()
            .skip(1)
            .map(|&name| CStr::from_ptr(name).to_string_lossy().into_owned())
            .collect();
        serve(OwnedFd::from_raw_fd(CONTROL_FD), &interfaces);
        libc::_exit(0)
    }
}
