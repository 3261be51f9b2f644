//! Which of an interface's engines each busy thread gets, and when a connection follows its thread.
//!
//! Both are decided in periodic *rounds*, so the data path only counts its calls. A thread is any number
//! that tells it from the others.

use std::collections::BTreeMap;
use std::time::Duration;

/// A thread with fewer calls in a second would gain less than its ring costs every frame.
const BUSY_RATE: f64 = 1000.0;
/// Rounds in a row in which a thread is busy before it gets an engine, and idle before it loses that.
const BUSY_ROUNDS: u32 = 2;
const IDLE_ROUNDS: u32 = 4;
/// Rounds in which no further ring is tried after one was refused.
const REFUSED_ROUNDS: u32 = 120;
/// A move takes some hundred microseconds, and a round has other work.
const MAX_MOVES: u32 = 128;
/// Rounds for which a connection has one user before its first move. Each move makes that four times as many.
const SETTLED_ROUNDS: u32 = 2;
const MAX_PENALISED_MOVES: u32 = 5;

/// The threads that wait for a socket through an epoll set or the like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiters {
    /// Only calls on the socket itself wait for it.
    None,
    /// Always this one.
    One(usize),
    /// It is no one thread's load, and stays where it is.
    Several,
}

/// Which thread uses one connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    thread: usize,
    /// That thread's calls since another's last.
    streak: u32,
    /// The same as of the last round.
    seen: u32,
    has_changed: bool,
    /// Whole rounds without another thread's call.
    rounds: u32,
}

impl Usage {
    /// For a connection that this thread has just adopted.
    pub fn new(thread: usize) -> Self {
        Self {
            thread,
            ..Self::default()
        }
    }

    /// Counts a send or a receive.
    #[inline]
    pub fn count(&mut self, thread: usize) {
        if self.thread != thread {
            *self = Self {
                has_changed: true,
                ..Self::new(thread)
            };
        }
        self.streak = self.streak.wrapping_add(1);
    }

    /// The thread that made the last call.
    pub fn thread(&self) -> usize {
        self.thread
    }

    /// Names the only thread that waits for it. An idle connection becomes that thread's.
    /// One that another thread uses is shared.
    fn note_waiter(&mut self, thread: usize) {
        match (self.thread == thread, self.streak == self.seen) {
            (true, _) => {}
            (false, true) => *self = Self::new(thread),
            (false, false) => (self.has_changed, self.rounds) = (true, 0),
        }
    }

    /// Its calls in this round, unless another thread made some too.
    fn end_round(&mut self) -> Option<u32> {
        let calls = (self.streak).wrapping_sub(std::mem::replace(&mut self.seen, self.streak));
        let is_alone = !std::mem::take(&mut self.has_changed);
        self.rounds = self.rounds.saturating_add(is_alone.into());
        is_alone.then_some(calls)
    }
}

#[derive(Debug, Default)]
struct Load {
    calls: u64,
    /// The calls of its busiest connection in this round, and the engine which that is on.
    busiest: (u32, usize),
    busy_rounds: u32,
    idle_rounds: u32,
    engine: Option<usize>,
}

/// The threads that use one interface, and the numbers of their engines.
#[derive(Debug, Default)]
pub struct Placement {
    threads: BTreeMap<usize, Load>,
    refused_rounds: u32,
    moves: u32,
}

impl Placement {
    /// The engine for a thread's connections, if it has been given one.
    pub fn engine_of(&self, thread: usize) -> Option<usize> {
        self.threads.get(&thread)?.engine
    }

    /// How many threads have been given this engine.
    pub fn threads_on(&self, engine: usize) -> usize {
        (self.threads.values().filter(|it| it.engine == Some(engine))).count()
    }

    /// Counts a connection that is on `engine`, once in each round, and says whether it should move.
    ///
    /// It has made `moves` so far. With no `least_streak` it never moves, and otherwise only after so many
    /// calls in a row from its thread.
    pub fn observe(
        &mut self,
        usage: &mut Usage,
        waiters: Waiters,
        engine: usize,
        moves: u32,
        mut least_streak: Option<u32>,
    ) -> bool {
        match waiters {
            Waiters::None => {}
            // Even an idle one has that thread poll the engine that it is on.
            Waiters::One(thread) => {
                usage.note_waiter(thread);
                least_streak = least_streak.map(|_| 0);
            }
            Waiters::Several => return false,
        }
        let Some(calls) = usage.end_round() else {
            return false;
        };
        if calls > 0 {
            let load = self.threads.entry(usage.thread).or_default();
            load.calls += u64::from(calls);
            load.busiest = load.busiest.max((calls, engine));
        }
        let is_due = usage.rounds >= SETTLED_ROUNDS << (2 * moves.min(MAX_PENALISED_MOVES))
            && least_streak.is_some_and(|least| usage.streak >= least)
            && self
                .engine_of(usage.thread)
                .is_some_and(|own| own != engine)
            && self.moves < MAX_MOVES;
        self.moves += u32::from(is_due);
        is_due
    }

    /// Ends a round that took `time`. Busy threads are spread over `engines`, some of which are open.
    pub fn end_round(&mut self, time: Duration, engines: usize, is_open: impl Fn(usize) -> bool) {
        self.moves = 0;
        self.refused_rounds = self.refused_rounds.saturating_sub(1);
        let mut shares = vec![0; engines];
        self.threads.retain(|_, load| {
            let calls = std::mem::take(&mut load.calls);
            (load.busy_rounds, load.idle_rounds) =
                match calls as f64 >= BUSY_RATE * time.as_secs_f64() {
                    true => (load.busy_rounds.saturating_add(1), 0),
                    false => (0, load.idle_rounds + 1),
                };
            load.idle_rounds
                < if load.engine.is_some() {
                    IDLE_ROUNDS
                } else {
                    1
                }
        });
        (self.threads.values().filter_map(|it| it.engine)).for_each(|engine| shares[engine] += 1);
        let is_usable =
            |&engine: &usize| engine == 0 || self.refused_rounds == 0 || is_open(engine);
        for load in self.threads.values_mut() {
            let (_, current) = std::mem::take(&mut load.busiest);
            if load.busy_rounds < BUSY_ROUNDS {
                continue;
            }
            load.engine.inspect(|&engine| shares[engine] -= 1);
            let preferred = load.engine.unwrap_or(current);
            let cost = |&engine: &usize| (shares[engine], engine != preferred, !is_open(engine));
            let engine = (0..engines).filter(is_usable).min_by_key(cost).unwrap_or(0);
            shares[*load.engine.insert(engine)] += 1;
        }
    }

    /// An engine's ring did not open, so its threads must share those that are open.
    pub fn refuse(&mut self, engine: usize) {
        self.refused_rounds = REFUSED_ROUNDS;
        (self.threads.values_mut()).for_each(|load| _ = load.engine.take_if(|own| *own == engine));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Default)]
    struct Connection {
        usage: Usage,
        engine: usize,
        moves: u32,
    }

    struct World {
        placement: Placement,
        connections: Vec<Connection>,
        engines: usize,
    }

    impl World {
        fn new(connections: usize, engines: usize) -> Self {
            let connections = vec![Connection::default(); connections];
            Self {
                placement: Placement::default(),
                connections,
                engines,
            }
        }

        /// Rounds of half a second. `user` gives the thread for a connection's index and a call's.
        fn run(
            &mut self,
            rounds: u32,
            calls: usize,
            user: impl Fn(usize, usize) -> usize,
        ) -> Vec<usize> {
            for _ in 0..rounds {
                for (index, it) in self.connections.iter_mut().enumerate() {
                    (0..calls).for_each(|call| it.usage.count(user(index, call)));
                    if (self.placement).observe(
                        &mut it.usage,
                        Waiters::None,
                        it.engine,
                        it.moves,
                        Some(100),
                    ) {
                        let thread = it.usage.thread();
                        it.engine = self.placement.engine_of(thread).unwrap();
                        (it.usage, it.moves) = (Usage::new(thread), it.moves + 1);
                    }
                }
                (self.placement).end_round(Duration::from_millis(500), self.engines, |engine| {
                    engine == 0
                });
            }
            self.connections.iter().map(|it| it.engine).collect()
        }
    }

    #[test]
    fn busy_threads_get_an_engine_each_and_then_share_them_evenly() {
        assert_eq!(World::new(3, 8).run(4, 1000, |_, _| 7), [0, 0, 0]);
        assert_eq!(
            World::new(4, 8).run(4, 1000, |index, _| index / 2),
            [0, 0, 1, 1]
        );
        let mut world = World::new(6, 3);
        assert_eq!(world.run(100, 1000, |index, _| index), [0, 1, 2, 0, 1, 2]);
        assert!(world.connections.iter().all(|it| it.moves <= 1));
    }

    #[test]
    fn slow_or_short_lived_threads_and_pools_get_none() {
        assert_eq!(World::new(3, 8).run(50, 400, |index, _| index), [0; 3]);
        assert_eq!(
            World::new(3, 8).run(50, 4000, |index, call| (index + call / 900) % 4),
            [0; 3]
        );
        let mut world = World::new(3, 8);
        for generation in 1..50 {
            assert_eq!(
                world.run(2, 4000, |index, _| generation * 3 + index),
                [0; 3]
            );
        }
    }

    #[test]
    fn a_connection_follows_its_thread_ever_more_slowly() {
        let mut world = World::new(3, 2);
        for turn in 0..100 {
            world.run(
                10,
                1000,
                |index, _| if index < 2 { index } else { turn % 2 },
            );
        }
        assert_eq!(world.connections[2].moves, 2);
        assert_eq!(world.run(40, 1000, |index, _| index.min(1)), [0, 1, 1]);
    }

    #[test]
    fn an_idle_thread_gives_its_engine_up_and_returns_to_it() {
        let mut world = World::new(2, 4);
        world.run(4, 1000, |index, _| 9 - index);
        world.run(IDLE_ROUNDS, 0, |_, _| 0);
        assert_eq!(world.placement.threads_on(1), 0);
        assert_eq!(world.run(50, 1000, |index, _| 9 - index), [1, 0]);
    }

    #[test]
    fn a_refused_ring_is_not_tried_again_soon() {
        let mut world = World::new(2, 4);
        world.run(3, 1000, |index, _| index);
        world.placement.refuse(1);
        assert_eq!(
            world.run(REFUSED_ROUNDS - 1, 1000, |index, _| index),
            [0, 0]
        );
        assert!(world.run(3, 1000, |index, _| index).contains(&1));
    }
}
