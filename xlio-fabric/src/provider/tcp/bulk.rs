//! When a link leaves a ring that copies, and when it returns.
//!
//! The measure is that of the sockets, [`BulkMeter`], with a frame in place of a call.

use std::time::Duration;

use xlio_engine::BulkMeter;
use xlio_host::clock;
use xlio_netstack::Instant;

use crate::provider::Traffic;

/// The fewest frames by whose size a link is judged.
const SAMPLE: u32 = 32;
/// The time between two looks at a link on the kernel.
const WINDOW: Duration = Duration::from_millis(100);
/// How long a link stays where it is after its first try at leaving, and after any later one.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(60)];

pub struct BulkPolicy {
    meter: BulkMeter,
    /// The totals when the link came to its ring, or on the kernel at the last look.
    base: Traffic,
    next_look: Instant,
    /// It doubles with each try, so that a link whose traffic alternates settles on the kernel.
    pause: Duration,
    /// A link on the kernel is to return once its ring is open.
    awaits_ring: bool,
}

/// Whether these frames are large on average, whatever their rate.
fn are_large(now: Instant, bytes: u64, frames: u32) -> bool {
    BulkMeter::default().suits_kernel(now, bytes, frames)
}

impl BulkPolicy {
    pub fn new(now: Instant) -> Self {
        Self {
            meter: BulkMeter::starting(now),
            base: Traffic::default(),
            next_look: now,
            pause: PAUSES[0],
            awaits_ring: false,
        }
    }

    /// Whether a link on its ring should try to leave now.
    pub fn leaves_ring(&mut self, now: Instant, total: Traffic) -> bool {
        let Traffic { bytes, frames } = total.since(self.base);
        // One that begins with bulk data goes before it has any under way.
        let is_bulk = (total.frames <= SAMPLE.into() && are_large(now, total.bytes, SAMPLE))
            || self.meter.outgrows_ring(now, bytes, frames as u32);
        if !is_bulk || now < self.next_look {
            return false;
        }
        // One that has long been content on its ring starts afresh.
        if clock::between(self.next_look, now) > PAUSES[1] {
            self.pause = PAUSES[0];
        }
        self.on_try(now, total);
        true
    }

    /// Whether a link on the kernel should try to return now. Only small frames gain on a ring, so
    /// a link that has merely paused or slowed down stays.
    pub fn leaves_kernel(&mut self, now: Instant, total: Traffic) -> bool {
        let Traffic { bytes, frames } = total.since(self.base);
        if now >= self.next_look && std::mem::take(&mut self.awaits_ring) {
            self.next_look = clock::after(now, self.pause);
            return true;
        }
        if now < self.next_look || frames < SAMPLE.into() {
            return false;
        }
        (self.base, self.next_look) = (total, clock::after(now, WINDOW));
        let is_light = !are_large(now, bytes, frames as u32);
        if is_light {
            self.on_try(now, total);
        }
        is_light
    }

    /// The link is on its ring again, and free to leave.
    pub fn on_return(&mut self, now: Instant) {
        self.next_look = now;
    }

    /// Its ring is being opened, so it is to try again soon.
    pub fn on_delay(&mut self, now: Instant) {
        self.awaits_ring = true;
        self.next_look = clock::after(now, WINDOW);
    }

    fn on_try(&mut self, now: Instant, total: Traffic) {
        (self.meter, self.base) = (BulkMeter::starting(now), total);
        self.next_look = clock::after(now, self.pause);
        self.pause = (self.pause * 2).min(PAUSES[1]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which a link moves. `traffic` gives each millisecond's frames and their size.
    fn moves(seconds: u64, traffic: impl Fn(u64) -> (u64, u64)) -> Vec<u64> {
        let mut policy = BulkPolicy::new(Instant::default());
        let (mut total, mut moves) = (Traffic::default(), Vec::new());
        for millisecond in 0..seconds * 1000 {
            let (frames, size) = traffic(millisecond);
            total.frames += frames;
            total.bytes += frames * size;
            let now = Instant::from_nanos(millisecond * 1_000_000);
            if moves.len() % 2 == 0 {
                moves.extend(policy.leaves_ring(now, total).then_some(millisecond));
            } else if policy.leaves_kernel(now, total) {
                policy.on_return(now);
                moves.push(millisecond);
            }
        }
        moves
    }

    const SMALL: (u64, u64) = (100, 64);
    const BULK: (u64, u64) = (2, 1 << 20);
    const IDLE: (u64, u64) = (0, 0);

    #[test]
    fn small_messages_never_leave_the_ring_even_in_a_flood_or_with_a_rare_large_one() {
        assert_eq!(moves(10, |_| (10_000, 1000)), []);
        assert_eq!(moves(10, |at| if at % 500 == 9 { BULK } else { SMALL }), []);
    }

    #[test]
    fn bulk_leaves_with_its_first_frame_and_stays_through_pauses() {
        assert_eq!(
            moves(100, |at| if at % 9000 < 50 { BULK } else { IDLE }),
            [0]
        );
    }

    #[test]
    fn a_link_follows_a_change_of_its_traffic() {
        let traffic = |at| if at / 1000 == 1 { BULK } else { SMALL };
        assert!(matches!(moves(5, traffic)[..], [1000..=1200, 2000..=2200]));
    }

    #[test]
    fn traffic_that_alternates_does_not_flap() {
        for phase in [30, 150, 400, 2000] {
            let moves = moves(600, |at| if at / phase % 2 == 0 { BULK } else { SMALL });
            let late = moves.iter().filter(|&&at| at > 120_000).count();
            assert!(late <= 2 * 8, "with phases of {phase} ms: {moves:?}");
        }
    }
}
