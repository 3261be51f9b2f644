//! The lock-free queue, with the real primitives and with loom's.
//!
//! crossbeam's spins while another thread is halfway through a slot, and a worker that spins on a
//! preempted thread holds its engine meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Lets another thread run. Yielding would not let one of lower priority.
fn pause() {
    xlio_host::sync::sleep(std::time::Duration::from_micros(1));
}

struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline]
    fn with_mut<R>(&self, task: impl FnOnce(*mut T) -> R) -> R {
        task(self.0.get())
    }
}

include!("queue.rs");

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
    use loom::thread::{spawn, yield_now as pause};

    include!("queue.rs");
    include!("../thread/wake_state.rs");

    fn model(test: fn()) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(test);
    }

    #[test]
    fn a_full_queue_refuses_and_nothing_is_lost_or_reordered() {
        model(|| {
            let queue = Arc::new(Queue::new(2));
            let producers = [[1, 2], [11, 12]].map(|values| {
                let queue = queue.clone();
                spawn(move || {
                    values
                        .into_iter()
                        .filter(|&value| queue.push(value).is_ok())
                        .collect::<Vec<_>>()
                })
            });
            let mut popped: Vec<_> = queue.pop().into_iter().collect();
            let pushed = producers.map(|producer| producer.join().unwrap());
            assert!(queue.len() <= 2);
            queue.drain(|value| popped.push(value));
            let (low, high): (Vec<i32>, Vec<i32>) = popped.iter().partition(|&&value| value < 10);
            assert_eq!([low, high], pushed);
            assert!(popped.len() >= 2);
        });
    }

    #[test]
    fn each_value_goes_to_one_consumer() {
        model(|| {
            let queue = Arc::new(Queue::new(2));
            queue.push(1).unwrap();
            let consumers = [(); 2].map(|()| {
                let queue = queue.clone();
                spawn(move || queue.pop())
            });
            queue.push(2).unwrap();
            let mut all: Vec<_> = consumers
                .into_iter()
                .filter_map(|it| it.join().unwrap())
                .collect();
            all.extend(queue.pop());
            all.sort_unstable();
            assert_eq!(all, [1, 2]);
        });
    }

    #[test]
    fn a_drain_reaches_the_callers_own_job() {
        model(|| {
            let queue = Arc::new(Queue::new(2));
            let other = queue.clone();
            let producer = spawn(move || other.push("theirs").unwrap());
            queue.push("ours").unwrap();
            let mut seen = Vec::new();
            queue.drain(|job| seen.push(job));
            assert!(seen.contains(&"ours"));
            producer.join().unwrap();
        });
    }

    // A job that is left in the queue leaves the worker parked, which loom reports as a deadlock.
    #[test]
    fn a_sleeping_worker_gets_every_job() {
        model(|| {
            let shared = Arc::new((Queue::new(2), WakeState::default()));
            for job in 0..2 {
                let (shared, worker) = (shared.clone(), loom::thread::current());
                spawn(move || {
                    shared.0.push(job).unwrap();
                    if shared.1.notify() {
                        worker.unpark();
                    }
                });
            }
            let ((queue, wake_state), mut done) = (&*shared, 0);
            loop {
                wake_state.take();
                done += std::iter::from_fn(|| queue.pop()).count();
                if done == 2 {
                    break;
                }
                if wake_state.announce_sleep() {
                    loom::thread::park();
                }
            }
        });
    }
}
