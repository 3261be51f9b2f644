//! Spreading a process's first adoption onto a ring over several of its calls.
//!
//! Each step is several times slower the first time: it opens sockets, reads files, and runs code that is
//! in no cache. So a try ends after any step that the process has not taken before. The next one, which
//! comes two calls later, passes that step quickly and gets one further.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use xlio_engine::Admitted;
use xlio_host::policy::Request;
use xlio_host::sync::lock;
use xlio_host::{LinuxHost, clock};
use xlio_netstack::Instant;

use crate::{Options, Reason};

/// How long an admission serves the next try. A flow on a ring keeps its own for far longer, until the
/// next review.
const ADMISSION_LIFETIME: Duration = Duration::from_millis(5);

/// In their order. A UDP socket takes only the first three.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    FrontendChecks,
    Route,
    Housekeeping,
    Options,
    /// The policy's verdict, which is needed before the ring is opened.
    Admission,
    /// Finding the next hop, once the ring is open. That try asks for the verdict again.
    NextHop,
}

pub(crate) struct FirstAdoption {
    is_spread: bool,
    /// A bit for each step.
    taken: AtomicU8,
    admission: Mutex<Option<(Admitted<LinuxHost>, Instant)>>,
}

impl FirstAdoption {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            is_spread: options.prefers_faster_path() && !options.interfaces.is_empty(),
            taken: AtomicU8::new(0),
            admission: Mutex::default(),
        }
    }

    /// Ends the try that is the first to have taken `step`.
    pub(crate) fn pause_after(&self, step: Step) -> Result<(), Reason> {
        let bit = 1 << step as u8;
        match self.is_spread && self.taken.fetch_or(bit, Relaxed) & bit == 0 {
            true => Err(Reason::FirstAdoption),
            false => Ok(()),
        }
    }

    /// The same for a try that has been admitted, which saves the next one a wait for the keeper.
    pub(crate) fn pause_with(
        &self,
        step: Step,
        admitted: Admitted<LinuxHost>,
    ) -> Result<Admitted<LinuxHost>, Reason> {
        let Err(reason) = self.pause_after(step) else {
            return Ok(admitted);
        };
        let earlier = lock(&self.admission).replace((admitted, clock::now()));
        drop(earlier);
        Err(reason)
    }

    /// The admission that the last try kept, if it is fresh and for the same request.
    pub(crate) fn take_admission(&self, request: &Request) -> Option<Admitted<LinuxHost>> {
        let (admitted, since) = lock(&self.admission).take_if(|it| it.0.request() == request)?;
        (clock::between(since, clock::now()) < ADMISSION_LIFETIME).then_some(admitted)
    }

    /// Releases a kept admission, since the socket may make no further call.
    pub(crate) fn release_admission(&self) {
        let admission = lock(&self.admission).take();
        drop(admission);
    }

    /// Housekeeping has ended, or is the parent's.
    pub(crate) fn start_again(&self) {
        self.taken.store(0, Relaxed);
        self.release_admission();
    }
}
