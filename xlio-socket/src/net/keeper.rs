//! A Rust program's keeper is its own executable, started again with an argument that a constructor
//! recognises before `main`. Nothing else needs to be installed.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use xlio_host::keeper::{CONTROL_FD, Launch, serve};

use crate::{Backend, InterfaceName};

const FIRST_ARGUMENTS: [&CStr; 2] = [c"xlio-keeper", c"--serve-as-xlio-keeper"];

/// The number puts it ahead of the program's own constructors.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, *const *const c_char) = serve_if_asked;

/// `None` if starting the executable would not reach our constructor, or if that would refuse.
pub(super) fn launch(interfaces: &[InterfaceName]) -> Option<Launch> {
    let names = interfaces.iter().filter_map(|interface| {
        let is_xdp = interface.backend == Some(Backend::Xdp);
        CString::new(interface.name.clone() + if is_xdp { ":xdp" } else { "" }).ok()
    });
    let arguments = FIRST_ARGUMENTS.map(CString::from).into_iter().chain(names);
    (is_in_executable() && !has_gained_privileges())
        .then(|| Launch::new(c"/proc/self/exe".into(), arguments.collect()))
}

/// False in a shared object, such as a Python extension.
fn is_in_executable() -> bool {
    let object_of = |address: *const c_void| {
        // SAFETY: zeros are valid, and `dladdr` takes any address.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &raw mut info);
            info.dli_fbase
        }
    };
    // SAFETY: always safe.
    let program_headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    object_of(program_headers as _) == object_of((&raw const CONSTRUCTOR).cast())
}

/// A setuid or file-capability program must not be a keeper for whoever starts it.
fn has_gained_privileges() -> bool {
    // SAFETY: always safe.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// # Safety
/// The arguments are those of `main`, as glibc passes them to a constructor.
unsafe extern "C" fn serve_if_asked(count: c_int, arguments: *const *const c_char) {
    if !cfg!(target_env = "gnu") {
        return;
    }
    // SAFETY: the caller's promise.
    let argument = |index| unsafe { CStr::from_ptr(*arguments.add(index)) };
    let mut arguments = (0..count as usize).map(argument);
    if !arguments.by_ref().take(2).eq(FIRST_ARGUMENTS) {
        return;
    }
    let interfaces: Vec<_> = arguments.map(|it| it.to_string_lossy().into()).collect();
    let _ = rustix::thread::set_name(FIRST_ARGUMENTS[0]);
    // SAFETY: the program has not begun, so nothing else owns the descriptor, which is seen to be open.
    unsafe {
        if has_gained_privileges() || libc::fcntl(CONTROL_FD, libc::F_GETFD) < 0 {
            libc::_exit(2);
        }
        // Sockets that it is passed must not take the numbers of the standard streams.
        for _ in 0..CONTROL_FD {
            libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        }
        serve(OwnedFd::from_raw_fd(CONTROL_FD), &interfaces);
        libc::_exit(0)
    }
}
