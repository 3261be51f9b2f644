//! When to try again with an interface whose ring has failed or did not open.

use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

use crate::Reason;

const FIRST_DELAY: Duration = Duration::from_secs(1);
/// A try may stall connections or reset the link, so the tries thin out quickly.
const GROWTH: u32 = 4;
const MAX_DELAY: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub(super) struct Backoff {
    /// The last failure, and until when it stands.
    failure: Option<(Reason, Instant)>,
    delay: Duration,
}

impl Backoff {
    /// Why no ring may be opened now.
    pub(super) fn check(&self, now: Instant) -> Result<(), Reason> {
        match &self.failure {
            Some((reason, until)) if now < *until => Err(reason.clone()),
            _ => Ok(()),
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Notes a failure, and says how long the next try has to wait.
    pub(super) fn fail(&mut self, reason: Reason, now: Instant) -> Duration {
        // A failure that long after the last is a new matter.
        let is_repeated = (self.failure.as_ref())
            .is_some_and(|(_, until)| clock::between(*until, now) < MAX_DELAY);
        self.delay = match is_repeated {
            true => (self.delay * GROWTH).min(MAX_DELAY),
            false => FIRST_DELAY,
        };
        self.failure = Some((reason.into_transient(), clock::after(now, self.delay)));
        self.delay
    }

    /// Notes a cause that will not go away.
    pub(super) fn give_up(&mut self, reason: Reason) {
        self.failure = Some((reason, clock::NEVER));
    }
}

#[test]
fn delays_grow_to_a_limit_and_start_afresh_after_a_quiet_time() {
    let (mut backoff, mut now) = (Backoff::default(), Instant::default());
    for seconds in [1, 4, 16, 64, 256, 900, 900] {
        assert!(backoff.check(now).is_ok());
        let delay = backoff.fail(Reason::permanent("it failed"), now);
        assert_eq!(delay.as_secs(), seconds);
        let refusal = backoff.check(clock::after(now, delay / 2));
        assert_eq!(refusal, Err(Reason::transient("it failed")));
        now = clock::after(now, delay);
    }
    let later = clock::after(now, MAX_DELAY);
    assert_eq!(backoff.fail(Reason::permanent("again"), later), FIRST_DELAY);
}
