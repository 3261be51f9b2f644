//! Holding signal handlers and cancellation back while a thread is inside the library.
//!
//! The kernel calls our trampoline in place of each handler. Inside, it blocks the signal and
//! sends it again, and the kernel delivers it afresh when the thread leaves. It also stands
//! in front of the handlers and the default action of [`faults`], which are never held back.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, compiler_fence};

use libc::{
    SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, sighandler_t, siginfo_t,
    sigset_t,
};
use xlio_socket::Thread;

use crate::{faults, masks, process, real};

/// The causes for which we [interrupt](Thread::interrupt) a wait.
const SIGNAL: u32 = 1;
pub(crate) const CANCELLATION: u32 = 2;

const SIGNALS: usize = 65;
/// From asm/signal.h. glibc adds it to every action that it sets on x86-64.
const SA_RESTORER: c_int = 0x0400_0000;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// What the program has set for a signal, where the kernel has the trampoline.
struct Action {
    handler: AtomicUsize,
    flags: AtomicI32,
    mask: AtomicU64,
}

static ACTIONS: [Action; SIGNALS] = [const {
    Action {
        handler: AtomicUsize::new(SIG_DFL),
        flags: AtomicI32::new(0),
        mask: AtomicU64::new(0),
    }
}; SIGNALS];

struct Local {
    deferring: Cell<bool>,
    /// Signals that the trampoline has blocked, as a kernel mask.
    deferred: AtomicU64,
    /// Whether any of them lacks `SA_RESTART`.
    breaks_calls: Cell<bool>,
}

thread_local! {
    static LOCAL: Local = const { Local { deferring: Cell::new(false), deferred: AtomicU64::new(0), breaks_calls: Cell::new(false) } };
}

#[inline]
pub(crate) fn are_deferred() -> bool {
    LOCAL.with(|local| local.deferring.get())
}

/// While this lives, the thread's handlers do not run and it cannot be cancelled.
pub(crate) struct SignalGuard {
    /// The state to come back to, if it was changed.
    cancel_state: Option<c_int>,
    /// The mask to come back to, if the call brought its own.
    mask: Option<u64>,
    interrupted: bool,
}

impl SignalGuard {
    /// `None` if the thread has one already.
    #[inline]
    pub(crate) fn raise() -> Option<Self> {
        Self::against_signals().map(Self::against_cancellation_too)
    }

    #[inline]
    pub(crate) fn against_cancellation_too(mut self) -> Self {
        // SAFETY: the pointer is valid.
        unsafe {
            real::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, self.cancel_state.insert(0))
        };
        self
    }

    /// One that leaves cancellation as it is.
    #[inline(always)]
    pub(crate) fn against_signals() -> Option<Self> {
        if LOCAL.with(|local| local.deferring.replace(true)) {
            return None;
        }
        compiler_fence(SeqCst);
        Some(Self {
            cancel_state: None,
            mask: None,
            interrupted: false,
        })
    }

    #[inline]
    pub(crate) fn was_cancellable(&self) -> bool {
        self.cancel_state != Some(PTHREAD_CANCEL_DISABLE)
    }

    /// Waits under the mask of `ppoll` and its kin. Signals that it lets in interrupt the wait.
    ///
    /// # Safety
    /// `mask` is null or readable.
    pub(crate) unsafe fn wait_with(&mut self, mask: *const sigset_t) {
        if !mask.is_null() {
            let before = masks::change(libc::SIG_SETMASK, u64::MAX);
            let deferred = LOCAL.with(|local| local.deferred.load(Relaxed));
            self.mask = Some(before & !deferred);
            // SAFETY: the kernel's mask is the start of the C library's.
            masks::change(
                libc::SIG_SETMASK,
                unsafe { mask.cast::<u64>().read() } & !masks::caught() | deferred,
            );
        }
    }

    /// Notes that the call ends because of a signal, and says whether `SA_RESTART` holds.
    pub(crate) fn interrupted(&mut self) -> bool {
        self.interrupted = true;
        LOCAL.with(|local| match local.deferred.load(Relaxed) {
            0 => !(1..SIGNALS as c_int).any(breaks_calls_unseen),
            _ => !local.breaks_calls.get(),
        })
    }

    #[cold]
    fn let_signals_in(mask: Option<u64>, interrupted: bool) {
        Thread::existing().map(Thread::take_interrupts);
        let deferred = LOCAL.with(|local| {
            local.breaks_calls.set(false);
            local.deferred.swap(0, SeqCst)
        });
        if mask.is_none() || interrupted {
            masks::change(libc::SIG_UNBLOCK, deferred);
        }
        mask.map(|mask| masks::change(libc::SIG_SETMASK, mask));
    }
}

impl Drop for SignalGuard {
    #[inline(always)]
    fn drop(&mut self) {
        self.restore();
    }
}

impl SignalGuard {
    /// Drops it. Unlike the compiler's own call, this is inlined, which leaves little of it on the fast path.
    #[inline(always)]
    pub(crate) fn lower(self) {
        ManuallyDrop::new(self).restore();
    }

    #[inline(always)]
    fn restore(&self) {
        // Before any handler runs, since one may never return.
        if let Some(state) = self.cancel_state {
            // SAFETY: this is the state that the thread had.
            unsafe { real::pthread_setcancelstate(state, null_mut()) };
        }
        // A call that succeeds leaves pending what only its own mask let in.
        if self.mask.is_some() && !self.interrupted {
            masks::change(libc::SIG_SETMASK, u64::MAX);
        }
        let pending = LOCAL.with(|local| {
            compiler_fence(SeqCst);
            local.deferring.set(false);
            compiler_fence(SeqCst);
            local.deferred.load(Relaxed) != 0
        });
        if pending || self.mask.is_some() {
            Self::let_signals_in(self.mask, self.interrupted);
        }
    }
}

fn installed(signal: c_int) -> sigaction {
    // SAFETY: zeros are a valid action, and it is only read.
    unsafe {
        let mut action = std::mem::zeroed();
        real::sigaction(signal, null(), &raw mut action);
        action
    }
}

/// A fault's handler must run at once.
fn is_deferrable(signal: c_int) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    (1..SIGNALS as c_int).contains(&signal)
        && !matches!(
            signal,
            SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS | SIGABRT
        )
}

fn is_function(handler: sighandler_t) -> bool {
    ![SIG_DFL, SIG_IGN, trampoline as Handler as sighandler_t].contains(&handler)
}

/// Whether the trampoline may stand in for a signal's handler.
fn is_followed(signal: c_int) -> bool {
    (is_deferrable(signal) || faults::is_caught(signal)) && !process::is_inert()
}

/// Whether it stands in for this one.
fn is_replaced(signal: c_int, handler: sighandler_t) -> bool {
    is_function(handler) || ([SIG_DFL, SIG_IGN].contains(&handler) && faults::is_caught(signal))
}

/// At start-up.
pub(crate) fn catch_faults() {
    if faults::enable() {
        for signal in faults::SIGNALS {
            let untouched = installed(signal).sa_flags;
            wrap(signal);
            ACTIONS[signal as usize].flags.store(untouched, SeqCst);
        }
        masks::unblock_inherited();
    }
}

/// Runs a call that starts a program. That inherits which signals are blocked, and which are ignored.
pub(crate) fn passing_on<T>(call: impl FnOnce() -> T) -> T {
    let ours = faults::SIGNALS.map(|signal| {
        let is_ignored = ACTIONS[signal as usize].handler.load(SeqCst) == SIG_IGN;
        let action = is_ignored.then(|| installed(signal));
        action.filter(is_ours).map(|action| (signal, action))
    });
    let install = |handler| {
        for &(signal, mut action) in ours.iter().flatten() {
            action.sa_sigaction = handler;
            // SAFETY: the action is valid.
            unsafe { real::sigaction(signal, &raw const action, null_mut()) };
        }
    };
    install(SIG_IGN);
    let result = masks::as_set(call);
    install(trampoline as Handler as sighandler_t);
    result
}

fn is_ours(action: &sigaction) -> bool {
    action.sa_sigaction == trampoline as Handler as sighandler_t
}

/// The kernel's part of one of the C library's sets.
fn kernel_mask(set: &mut sigset_t) -> &mut u64 {
    // SAFETY: it is the set's first word.
    unsafe { &mut *std::ptr::from_mut(set).cast() }
}

/// Whether a handler that was installed past us, as after `dlopen`, could have ended a call.
fn breaks_calls_unseen(signal: c_int) -> bool {
    let action = installed(signal);
    is_deferrable(signal) && is_function(action.sa_sigaction) && action.sa_flags & SA_RESTART == 0
}

unsafe extern "C" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if faults::is_caught(signal) {
        // SAFETY: the kernel made both.
        return unsafe { on_fault(signal, info, context) };
    }
    // Signals that are deferred but not yet let in belong to the interrupted code's mask.
    if LOCAL.with(|local| local.deferring.get() || local.deferred.load(Relaxed) != 0)
        && !context.is_null()
    {
        // SAFETY: the kernel made both.
        return unsafe { defer(signal, info, context.cast()) };
    }
    let Some(action) = ACTIONS.get(signal as usize) else {
        return;
    };
    let handler = action.handler.load(SeqCst);
    if is_function(handler) {
        // SAFETY: the program installed it. One that takes a single argument ignores the others.
        masks::during_handler(signal, action.mask.load(SeqCst), || unsafe {
            std::mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context)
        });
    }
}

unsafe fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: `info` and `context` are the kernel's, or null from a handler that passes the signal on.
    // The program installed its handler, and zeros are the default action.
    unsafe {
        let Action { handler, flags, .. } = &ACTIONS[signal as usize];
        let details = info
            .as_ref()
            .zip(context.cast::<libc::ucontext_t>().as_mut());
        if let Some((info, context)) = details {
            if faults::recover(info, context) {
                return;
            }
            let mask = kernel_mask(&mut context.uc_sigmask);
            let is_blocked = masks::seemingly_blocked(*mask) & masks::bit(signal) != 0;
            if faults::was_sent(info) && is_blocked {
                *mask |= masks::bit(signal);
                return leave_pending(signal, info);
            }
            if faults::was_sent(info) && handler.load(SeqCst) == SIG_IGN {
                return;
            }
        }
        let handler = match flags.load(SeqCst) & SA_RESETHAND {
            0 => handler.load(SeqCst),
            _ => handler.swap(SIG_DFL, SeqCst),
        };
        if is_function(handler) {
            return std::mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context);
        }
        // If a seccomp filter refuses this, the fault would come here for ever. A blocked one is fatal too.
        if real::sigaction(signal, &std::mem::zeroed(), null_mut()) != 0
            && let Some(context) = context.cast::<libc::ucontext_t>().as_mut()
        {
            libc::sigaddset(&raw mut context.uc_sigmask, signal);
        }
        // Either way the process dies at the interrupted instruction, with the signal's own details.
        if !info.as_ref().is_some_and(faults::recurs) {
            requeue(signal, info);
        }
    }
}

/// Sends a signal that the program has blocked again, to this thread or to the process as before.
fn leave_pending(signal: c_int, info: &siginfo_t) {
    let (errno, code) = (real::errno(), info.si_code);
    let info = std::ptr::from_ref(info).cast_mut();
    masks::block(signal);
    // SAFETY: `info` is valid, and only read.
    unsafe {
        if code == libc::SI_TKILL {
            requeue(signal, info);
        } else {
            // Linux keeps the details only for a thread that names itself, which stands for its process.
            let (thread, number) = (libc::gettid() as usize, signal as usize);
            real::syscall(
                libc::SYS_rt_sigqueueinfo,
                thread,
                number,
                info as usize,
                0,
                0,
                0,
            );
        }
    }
    real::set_errno(errno);
}

unsafe fn defer(signal: c_int, info: *mut siginfo_t, context: *mut libc::ucontext_t) {
    let errno = real::errno();
    let bit = masks::bit(signal);
    masks::change(libc::SIG_BLOCK, bit);
    let mut action = installed(signal);
    // SAFETY: `info` and `context` are the kernel's, for this delivery.
    unsafe {
        if action.sa_flags & SA_RESETHAND != 0 && action.sa_sigaction == SIG_DFL {
            action.sa_sigaction = trampoline as Handler as sighandler_t;
            real::sigaction(signal, &raw const action, null_mut());
        }
        libc::sigaddset(&raw mut (*context).uc_sigmask, signal);
        requeue(signal, info);
    }
    LOCAL.with(|local| {
        local.deferred.fetch_or(bit, SeqCst);
        if action.sa_flags & SA_RESTART == 0 {
            local.breaks_calls.set(true);
        }
    });
    Thread::existing().inspect(|thread| thread.interrupt(SIGNAL));
    real::set_errno(errno);
}

/// Makes a blocked signal pending again, ahead of any of its number that came after it.
unsafe fn requeue(signal: c_int, info: *mut siginfo_t) {
    /// A `si_code` that no sender uses.
    const MARKER: c_int = -0x786c;
    // SAFETY: each `siginfo_t` is valid, as zeros are, and so are the mask and the time.
    unsafe {
        let queue = |info: *const siginfo_t| {
            real::syscall(
                libc::SYS_rt_tgsigqueueinfo,
                std::process::id() as usize,
                libc::gettid() as usize,
                signal as usize,
                info as usize,
                0,
                0,
            ) == 0
        };
        let mut other: siginfo_t = std::mem::zeroed();
        other.si_code = MARKER;
        let marked = signal >= libc::SIGRTMIN() && queue(&raw const other);
        queue(info);
        // Real-time signals queue. Those in front of the marker go round to the back.
        let (set, no_wait) = (1u64 << (signal - 1), [0u64; 2]);
        while marked
            && real::syscall(
                libc::SYS_rt_sigtimedwait,
                &raw const set as usize,
                &raw mut other as usize,
                no_wait.as_ptr() as usize,
                8,
                0,
                0,
            ) > 0
            && other.si_code != MARKER
        {
            queue(&raw const other);
        }
    }
}

/// `sigaction`, with the trampoline put in and taken out.
pub(crate) unsafe fn exchange(
    signal: c_int,
    action: *const sigaction,
    before: *mut sigaction,
    next: unsafe fn(c_int, *const sigaction, *mut sigaction) -> c_int,
) -> c_int {
    // SAFETY: the pointers are the caller's, and may be the same.
    unsafe {
        // Another preloaded library may pass our own call back to us, under the other name.
        if !is_followed(signal) || action.as_ref().is_some_and(is_ours) {
            return next(signal, action, before);
        }
        let Action {
            handler,
            flags,
            mask,
        } = &ACTIONS[signal as usize];
        let old = (handler.load(SeqCst), flags.load(SeqCst), mask.load(SeqCst));
        // A fault of ours must not use up a handler that is for one signal only.
        let (changed, unblocked) = match faults::is_caught(signal) {
            true => (SA_SIGINFO | SA_RESETHAND, 0),
            false => (SA_SIGINFO, masks::caught()),
        };
        let mut action = action.as_ref().copied();
        if let Some(action) = action
            .as_mut()
            .filter(|action| is_replaced(signal, action.sa_sigaction) && !process::is_vfork_child())
        {
            handler.store(action.sa_sigaction, SeqCst);
            flags.store(action.sa_flags | SA_RESTORER, SeqCst);
            mask.store(*kernel_mask(&mut action.sa_mask), SeqCst);
            *kernel_mask(&mut action.sa_mask) &= !unblocked;
            action.sa_sigaction = trampoline as Handler as sighandler_t;
            action.sa_flags = action.sa_flags & !changed | SA_SIGINFO;
        }
        let result = next(
            signal,
            action.as_ref().map_or(null(), std::ptr::from_ref),
            before,
        );
        if let Some(before) = before
            .as_mut()
            .filter(|before| result == 0 && is_ours(before))
        {
            before.sa_sigaction = old.0;
            before.sa_flags = before.sa_flags & !changed | old.1 & changed;
            *kernel_mask(&mut before.sa_mask) |= old.2 & unblocked;
            if old.1 & SA_RESTORER == 0 {
                (before.sa_flags, before.sa_restorer) = (old.1, None);
            }
        }
        result
    }
}

/// Runs `signal` or one of its kin, which choose the flags, and then puts the trampoline in.
pub(crate) fn rewrap(signal: c_int, install: impl FnOnce() -> sighandler_t) -> sighandler_t {
    if !is_followed(signal) {
        return install();
    }
    let old = ACTIONS[signal as usize].handler.load(SeqCst);
    let before = install();
    wrap(signal);
    if before == trampoline as Handler as sighandler_t {
        old
    } else {
        before
    }
}

/// Puts the trampoline in place of what is installed.
fn wrap(signal: c_int) {
    let action = installed(signal);
    if is_replaced(signal, action.sa_sigaction) {
        // SAFETY: the action is valid.
        unsafe { exchange(signal, &raw const action, null_mut(), real::sigaction) };
    }
}

/// Undoes a [`SignalGuard`] that was forgotten.
pub(crate) fn stop_deferring() {
    LOCAL.with(|local| local.deferring.set(false));
}
