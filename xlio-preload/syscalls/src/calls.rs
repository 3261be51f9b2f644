//! The system calls that the library must see in order to carry a socket.

#![allow(non_upper_case_globals, reason = "libc's names")]

use libc::*;

macro_rules! calls {
    ($($constant:ident)*) => {
        &[$(($constant, stringify!($constant))),*]
    };
}

/// Those whose first argument is the descriptor that they act on.
const ON_DESCRIPTOR: &[(c_long, &str)] = calls! {
    SYS_read SYS_readv SYS_preadv2 SYS_recvfrom SYS_recvmsg SYS_recvmmsg
    SYS_write SYS_writev SYS_pwritev2 SYS_sendto SYS_sendmsg SYS_sendmmsg
    SYS_connect SYS_shutdown SYS_getsockopt SYS_setsockopt SYS_ioctl SYS_fcntl SYS_close SYS_dup
};

/// Those that take several descriptors, or give all of them to another process.
const OTHERS: &[(c_long, &str)] = calls! {
    SYS_splice SYS_sendfile SYS_io_submit SYS_io_uring_setup SYS_io_uring_enter
    SYS_ppoll SYS_pselect6 SYS_epoll_ctl SYS_epoll_pwait SYS_epoll_pwait2
    SYS_close_range SYS_dup3 SYS_clone SYS_clone3 SYS_execve SYS_execveat
};

/// Their older forms, which newer architectures lack.
const LEGACY: &[(c_long, &str)] = cfg_select! {
    target_arch = "x86_64" => {
        calls! { SYS_poll SYS_select SYS_epoll_wait SYS_dup2 SYS_fork SYS_vfork }
    }
    _ => { &[] }
};

/// The libc crate lacks it on AArch64.
#[cfg(target_arch = "aarch64")]
const SYS_sendfile: c_long = 71;

/// The name of a call that could touch an accelerated socket. `argument` gives every value that the
/// first or the second argument can have, if that is known.
pub(crate) fn touching_sockets(
    number: u32,
    argument: impl Fn(usize) -> Option<Vec<u32>>,
) -> Option<&'static str> {
    let number = c_long::from(number);
    let is_it = |call: &&(c_long, &str)| call.0 == number;
    let (_, constant) = ON_DESCRIPTOR
        .iter()
        .chain(OTHERS)
        .chain(LEGACY)
        .find(is_it)?;
    let may_be = |index, matters: fn(u32) -> bool| {
        argument(index).is_none_or(|values| values.into_iter().any(matters))
    };
    // A socket that is a standard stream is never accelerated.
    let is_on_standard_stream = ON_DESCRIPTOR.iter().any(|call| is_it(&call))
        && !may_be(0, |fd| fd as c_int > STDERR_FILENO);
    let matters = match number {
        _ if is_on_standard_stream => false,
        SYS_ioctl => may_be(1, is_socket_request),
        SYS_fcntl => may_be(1, |it| {
            matches!(it as c_int, F_DUPFD | F_DUPFD_CLOEXEC | F_SETFL)
        }),
        _ => true,
    };
    matters.then(|| constant.trim_start_matches("SYS_"))
}

/// The requests that read a socket's queues or change how it blocks.
fn is_socket_request(request: u32) -> bool {
    // From linux/sockios.h: SIOCATMARK, SIOCGSTAMP and SIOCGSTAMPNS.
    matches!(
        request.into(),
        FIONBIO | FIOASYNC | FIONREAD | TIOCOUTQ | SIOCOUTQNSD | 0x8905..=0x8907
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(number: c_long, arguments: [Option<u32>; 2]) -> Option<&'static str> {
        touching_sockets(number as u32, |index| arguments[index].map(|it| vec![it]))
    }

    #[test]
    fn constant_arguments_can_rule_a_socket_out() {
        assert_eq!(name(SYS_futex, [None, None]), None);
        assert_eq!(name(SYS_write, [None, None]), Some("write"));
        assert_eq!(name(SYS_write, [Some(2), None]), None);
        assert_eq!(name(SYS_dup3, [Some(2), None]), Some("dup3"));
        assert_eq!(name(SYS_ioctl, [None, Some(TIOCGWINSZ as u32)]), None);
        assert_eq!(
            name(SYS_ioctl, [None, Some(FIONREAD as u32)]),
            Some("ioctl")
        );
        assert_eq!(name(SYS_fcntl, [None, Some(F_GETFL as u32)]), None);
        assert_eq!(name(SYS_fcntl, [None, None]), Some("fcntl"));
    }
}
