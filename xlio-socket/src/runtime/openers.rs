//! The threads that open rings or wait for a grace period. Housekeeping starts and joins them, since it can
//! do so with no lock held.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Runtime;
use crate::Caller;
use crate::interface::{Interface, OpeningJob};
use crate::owner::Notice;

type Argument = (&'static Runtime, Job);

enum Job {
    Open(Arc<OpeningJob>),
    PrepareSocket,
    AwaitGracePeriod,
}

impl Job {
    fn name(&self) -> &'static CStr {
        match self {
            Self::Open(_) => c"xlio-opener",
            Self::PrepareSocket => c"xlio-rx-ring",
            Self::AwaitGracePeriod => c"xlio-rcu",
        }
    }

    fn give_up(&self, runtime: &Runtime, caller: &Caller) {
        match self {
            Self::Open(job) => job.give_up(),
            Self::PrepareSocket => {}
            // Nobody else would, so this thread waits.
            Self::AwaitGracePeriod => await_grace_period(runtime, caller),
        }
    }
}

fn await_grace_period(runtime: &Runtime, caller: &Caller) {
    for owner in runtime.context.grace_periods.run(caller) {
        runtime.context.defer(owner, Notice::GracePeriodEnded);
    }
    // The next may be due.
    runtime.wake_housekeeping();
}

#[derive(Default)]
pub(super) struct Openers(Vec<libc::pthread_t>);

impl Openers {
    /// Starts a thread for each ring or grace period that waits for one, and joins those that have ended.
    pub(super) fn tend(&mut self, runtime: &'static Runtime, caller: &Caller) {
        // SAFETY: each thread is ours, and is joined once.
        let is_running = |thread| unsafe { libc::pthread_tryjoin_np(thread, null_mut()) } != 0;
        // Joining and creating call the program's allocator, whose fork handlers may hold its locks.
        (self.0).retain(|&thread| caller.outside(|| is_running(thread)));
        for job in runtime.interfaces.iter().filter_map(Interface::opening_job) {
            self.start(runtime, caller, Job::Open(job));
        }
        if runtime.context.grace_periods.begin() {
            self.start(runtime, caller, Job::AwaitGracePeriod);
        }
    }

    /// Starts a thread for the slowest step of the first ring, which need not wait for an admission.
    pub(super) fn prepare_socket(&mut self, runtime: &'static Runtime, caller: &Caller) {
        if runtime.context.has_announced_ring() {
            self.start(runtime, caller, Job::PrepareSocket);
        }
    }

    fn start(&mut self, runtime: &'static Runtime, caller: &Caller, job: Job) {
        let argument: *mut Argument = Box::into_raw(Box::new((runtime, job)));
        let mut thread = 0;
        // SAFETY: `main` gets what it expects. It inherits our mask, which blocks all signals.
        let create =
            || unsafe { libc::pthread_create(&raw mut thread, null(), main, argument.cast()) };
        match caller.outside(create) {
            0 => self.0.push(thread),
            // SAFETY: no thread has got it.
            _ => unsafe { Box::from_raw(argument) }
                .1
                .give_up(runtime, caller),
        }
    }

    /// Gives up the rings that are on their way, and waits for their threads.
    pub(super) fn stop(self, runtime: &Runtime, caller: &Caller) {
        (runtime.interfaces.iter()).for_each(Interface::abandon_opening);
        for &thread in &self.0 {
            // SAFETY: as in `tend`.
            caller.outside(|| unsafe { libc::pthread_join(thread, null_mut()) });
        }
    }
}

extern "C" fn main(argument: *mut c_void) -> *mut c_void {
    let argument = argument.cast::<Argument>();
    // SAFETY: `tend` has given this thread the box.
    let runtime = unsafe { (*argument).0 };
    runtime.context.frontend.thread_started();
    let caller = Caller::enter();
    runtime.threads.openers.fetch_add(1, SeqCst);
    // SAFETY: as above. It is freed inside the gate.
    let (_, job) = *unsafe { Box::from_raw(argument) };
    let _ = rustix::thread::set_name(job.name());
    match job {
        _ if runtime.is_suspended() => job.give_up(runtime, &caller),
        // SAFETY: the thread ends here.
        Job::Open(job) => unsafe { job.run(&caller) },
        Job::PrepareSocket => runtime.context.prepare_announced_socket(),
        Job::AwaitGracePeriod => await_grace_period(runtime, &caller),
    }
    runtime.threads.openers.fetch_sub(1, SeqCst);
    null_mut()
}
