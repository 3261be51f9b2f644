//! The kernel's and the firmware's part: making, changing and destroying a process's objects.

use std::os::fd::OwnedFd;
use std::time::Instant;

use libc::{EBUSY, EINVAL, EOPNOTSUPP, EPERM};

use crate::bus::Region;
use crate::device::{CLOCK_PAGE, Context, PAGE, State};
use crate::objects::{Completions, OPERATIONS, Operation, READY_TO_SEND, REQUEST, Sender};
use crate::receive::{FAILED, READY, RESET, ReceiveQueue};
use crate::steering::{KEY, Rule};
use crate::{Bus, CompletionQueue, SendQueue, VECTORS};

fn require(condition: bool, otherwise: i32) -> Result<(), i32> {
    condition.then_some(()).ok_or(otherwise)
}

impl Context {
    /// The operation, and its two results or its error number.
    pub fn execute(
        &mut self,
        request: &[u8; REQUEST],
        passed: Option<OwnedFd>,
        state: &mut State,
    ) -> (Operation, Result<[u64; 2], i32>) {
        let word =
            |index: usize| u64::from_ne_bytes(std::array::from_fn(|at| request[index * 8 + at]));
        let operation = OPERATIONS[word(0) as usize];
        let result = match state.faults.refuse {
            Some((refused, errno)) if refused == operation => Err(errno),
            _ if word(1) == 0
                && matches!(
                    operation,
                    Operation::SendQueue | Operation::Receiver | Operation::Rule
                ) =>
            {
                Err(EPERM)
            }
            _ => self.apply(
                operation,
                std::array::from_fn(|index| word(2 + index)),
                &request[96..],
                passed,
                state,
            ),
        };
        (operation, result)
    }

    fn apply(
        &mut self,
        operation: Operation,
        words: [u64; 10],
        bytes: &[u8],
        passed: Option<OwnedFd>,
        state: &mut State,
    ) -> Result<[u64; 2], i32> {
        let (objects, first) = (&mut self.objects, words[0] as u32);
        let mut made = 0;
        match operation {
            Operation::Open => {
                state.record.opened += 1;
                return Ok([(!state.faults.large_pages).into(), 0]);
            }
            Operation::Query => return Ok([(!state.faults.basic).into(), 0]),
            Operation::Map => {
                let page = match (words[0] >> 8, words[0] as usize & 0xff) {
                    (0 | 3, index) if index < CLOCK_PAGE => index,
                    (5, _) if !state.faults.large_pages => CLOCK_PAGE,
                    _ => return Err(EINVAL),
                };
                return Ok([(page * PAGE) as u64, 0]);
            }
            Operation::Events => objects.events = passed,
            Operation::Channel => objects.channels.extend(passed.map(|pipe| (words[0], pipe))),
            Operation::Domain => made = objects.add(operation, &[])?,
            Operation::Register => {
                let [domain, start, len, iova, access, lockable, ..] = words;
                let regions = self.process.regions.values();
                let pinned: u64 = regions
                    .map(|region| region.bytes.end - region.bytes.start)
                    .sum();
                let lockable = lockable.min(state.faults.max_pinned.unwrap_or(u64::MAX));
                require(pinned + len <= lockable, libc::ENOMEM)?;
                require(len > 0 && iova == start, EINVAL)?;
                require(
                    [start, start + len - 1]
                        .iter()
                        .all(|&at| self.process.read(at, &mut [0])),
                    libc::EFAULT,
                )?;
                made = objects.add(operation, &[(domain, Operation::Domain)])?;
                self.process.regions.insert(
                    made,
                    Region {
                        domain: first,
                        bytes: start..start + len,
                        writable: access & 1 != 0,
                    },
                );
                state.record.registrations.push((start, len, access as u32));
            }
            Operation::Completions => {
                let [entries, record, count, size, cookie, channel, vector, ..] = words;
                require(
                    size == 64 && count.is_power_of_two() && vector < VECTORS.into(),
                    EINVAL,
                )?;
                state.record.vectors.push(vector as u32);
                made = objects.add(operation, &[])?;
                // Zeros would look like an arming.
                self.process.write(record + 4, &[0xff; 4]);
                let queue = CompletionQueue::new(entries, count as u32, record);
                objects.completions.insert(
                    made,
                    Completions {
                        queue,
                        event: (channel, cookie),
                    },
                );
            }
            Operation::Moderate => {
                require(words[2] < 4096, EINVAL)?;
                state.record.moderation = (words[1], words[2]);
                objects
                    .completions
                    .get_mut(&first)
                    .ok_or(EINVAL)?
                    .queue
                    .moderation = state.record.moderation;
            }
            Operation::SendQueue => {
                let [domain, completions, entries, record, count, user_index, ..] = words;
                require(count.is_power_of_two(), EINVAL)?;
                // Each page has two registers that are in use, and libmlx5 keeps the very first.
                let is_free = |register: &usize| {
                    register % 4 < 2
                        && objects
                            .senders
                            .values()
                            .all(|other| other.register != *register)
                };
                let register = (1..4 * CLOCK_PAGE).find(is_free).ok_or(libc::ENOMEM)?;
                let handle = objects.add(
                    operation,
                    &[
                        (domain, Operation::Domain),
                        (completions, Operation::Completions),
                    ],
                )?;
                objects.last_sender += 1;
                let number = 0x1_2300 + objects.last_sender;
                let mut queue = SendQueue::new(number, first, entries, count as u32, record);
                queue.user_index = user_index as u32;
                let sender = Sender {
                    queue,
                    completions: completions as u32,
                    state: 0,
                    register,
                    is_known_failed: false,
                    kbps: 0,
                    free_at: Instant::now(),
                };
                objects.senders.insert(handle, sender);
                return Ok([handle.into(), (register as u64) << 24 | u64::from(number)]);
            }
            Operation::SendState => {
                let sender = objects.senders.get_mut(&first).ok_or(EINVAL)?;
                // Only the step to INIT names the port.
                let is_legal = matches!(
                    (sender.state, words[1], words[2], words[3]),
                    (_, 0, 1, _) | (0, 1, 0x21, 1) | (1, 2, 1, _) | (2, READY_TO_SEND, 1, _)
                );
                require(
                    is_legal
                        && sender.queue.has_failed == std::mem::take(&mut sender.is_known_failed),
                    EINVAL,
                )?;
                sender.state = words[1];
                if sender.state == 0 {
                    sender.queue.reset();
                    sender.kbps = 0;
                    self.pages.take_doorbells(sender.register);
                }
            }
            Operation::SendQuery => {
                let sender = objects.senders.get_mut(&first).ok_or(EINVAL)?;
                sender.is_known_failed = sender.queue.has_failed;
            }
            Operation::Pace => {
                require(!state.faults.basic, EOPNOTSUPP)?;
                objects
                    .senders
                    .get_mut(&first)
                    .filter(|sender| sender.state == READY_TO_SEND)
                    .ok_or(EINVAL)?
                    .kbps = words[1];
            }
            Operation::ReceiveQueue => {
                let [
                    domain,
                    completions,
                    entries,
                    record,
                    count,
                    size,
                    stride,
                    strides,
                    options,
                    user_index,
                ] = words;
                let striding = (strides != 0).then_some((1 << stride, 1 << strides));
                let is_shaped = striding.is_none()
                    || !state.faults.basic
                        && (6..=13).contains(&stride)
                        && (9..=16).contains(&strides);
                require(
                    is_shaped && options == 0 && size == 4 + u64::from(strides != 0),
                    EINVAL,
                )?;
                made = objects.add(
                    operation,
                    &[
                        (domain, Operation::Domain),
                        (completions, Operation::Completions),
                    ],
                )?;
                let (count, state) = (count as u32, RESET);
                let queue = ReceiveQueue {
                    domain: first,
                    entries,
                    record,
                    count,
                    striding,
                    state,
                    known_state: state,
                    user_index: user_index as u32,
                    used: 0,
                    stride: 0,
                    drops: 0,
                };
                objects.receivers.insert(made, (queue, completions as u32));
            }
            Operation::ReceiveState => {
                let (queue, _) = objects.receivers.get_mut(&first).ok_or(EINVAL)?;
                let from = if words[2] & 2 != 0 {
                    words[3]
                } else {
                    queue.known_state
                };
                require(
                    from == queue.state
                        && matches!(
                            (from, words[1]),
                            (RESET, READY) | (READY, FAILED) | (FAILED, RESET)
                        ),
                    EINVAL,
                )?;
                (queue.state, queue.known_state, queue.used, queue.stride) =
                    (words[1], words[1], 0, 0);
            }
            Operation::Table => {
                require(words[0] == 0, EOPNOTSUPP)?;
                made = objects.add(operation, &[(words[1], Operation::ReceiveQueue)])?;
            }
            Operation::Receiver => {
                require(
                    words[1..3] == [1, 40] && matches!(words[3], 0 | 0x33 | 0x3c | 0xc3 | 0xcc),
                    EINVAL,
                )?;
                made = objects.add(operation, &[(words[0], Operation::Table)])?;
                objects
                    .hashes
                    .insert(made, (words[3] as u8, std::array::from_fn(|at| bytes[at])));
            }
            Operation::Rule => {
                let [receiver, priority, flags, tag, port, by_main_thread, ..] = words;
                state.record.rules_by_main_thread += by_main_thread;
                require(priority < 8, libc::ENOMEM)?;
                require(flags & !2 == 0 && tag < 1 << 24 && port == 1, EINVAL)?;
                made = objects.add(operation, &[(receiver, Operation::Receiver)])?;
                let queue = objects.parents[&objects.parents[&first].1[0]].1[0];
                let [value, mask] =
                    [0, KEY].map(|start| std::array::from_fn(|at| bytes[start + at]));
                let (rule, destination) = (
                    Rule {
                        priority,
                        takes: flags == 0,
                        value,
                        mask,
                    },
                    (self.id, queue, tag as u32, objects.hashes[&first]),
                );
                state
                    .add_rule(&rule, destination)
                    .inspect_err(|_| _ = objects.parents.remove(&made))?;
                objects.rules.insert(made, (rule, destination));
            }
            Operation::Destroy => return self.destroy(first, state),
        }
        Ok([made.into(), made.into()])
    }

    fn destroy(&mut self, handle: u32, state: &mut State) -> Result<[u64; 2], i32> {
        let objects = &mut self.objects;
        if let Some((rule, destination)) = objects.rules.remove(&handle) {
            state.remove_rule(&rule, destination);
        } else if let Some((kind, _)) = objects
            .parents
            .values()
            .find(|(_, parents)| parents.contains(&handle))
        {
            state
                .record
                .violations
                .push(format!("an object was destroyed before its {kind:?}"));
            return Err(EBUSY);
        }
        objects.parents.remove(&handle).ok_or(EINVAL)?;
        objects.senders.remove(&handle);
        objects.receivers.remove(&handle);
        self.process.regions.remove(&handle);
        Ok([
            objects
                .completions
                .remove(&handle)
                .map_or(0, |queue| queue.event.1),
            0,
        ])
    }
}
