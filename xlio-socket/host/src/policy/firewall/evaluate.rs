//! Follows every way that a flow's packets can take through a base chain.
//!
//! A rule that may or may not match is followed both ways. The flow passes only if every way ends
//! in acceptance and meets nothing that acts on single packets.

use std::net::IpAddr;

use super::Firewall;
use super::nftables::{Element, Membership};
use super::packet::{Packet, Tracking};
use super::rule::{BaseChain, ChainId, Condition, Expression, Field, LookupOutput, Rule, Verdict};
use super::value::{Byte, Doubt, MAX_LEN, Truth, Value};
use crate::policy::{Cause, Refusal};

/// nftables allows 16 jumps. Legacy iptables has no limit.
const MAX_DEPTH: usize = 32;
/// Rules to look at for one flow, which takes some tens of milliseconds.
const MAX_RULES: u32 = 200_000;
/// nftables' registers are words of this many bytes.
const WORD: usize = 4;

/// What the evaluation of one flow has found so far.
#[derive(Default)]
pub(super) struct Findings {
    /// If present, collects every refusal instead of stopping at the first.
    pub all: Option<Vec<Refusal>>,
    /// The answer rests on a set that can change without notice.
    pub is_volatile: bool,
    rules_seen: u32,
}

pub(super) struct Evaluation<'a, 'packet> {
    firewall: &'a mut Firewall,
    packet: &'a mut Packet<'packet>,
    findings: &'a mut Findings,
    registers: [Byte; MAX_LEN],
    doubts: [Doubt; MAX_LEN / WORD],
    /// Present once some packets may have taken another way than this one.
    doubt: Option<Doubt>,
    /// The fields that rules have begun with, which stay the same throughout a base chain.
    loaded: Vec<(Field, Option<Value>)>,
}

/// What an expression means for the rest of its rule.
enum Step {
    /// The rule goes on if this holds.
    Next(Truth),
    End(Verdict),
    /// The rule does what this verb phrase says to each packet.
    Acts(String),
}

const NEXT: Step = Step::Next(Truth::Yes);

impl<'a, 'packet> Evaluation<'a, 'packet> {
    pub fn run(
        firewall: &'a mut Firewall,
        packet: &'a mut Packet<'packet>,
        findings: &'a mut Findings,
        base: &BaseChain,
    ) -> Result<(), Refusal> {
        let doubt = (packet.has_extension_header()).then_some(Doubt::Depends("extension headers"));
        let mut evaluation = Self {
            firewall,
            packet,
            findings,
            registers: [Byte::UNKNOWN; _],
            doubts: [Doubt::AnyFlow; _],
            doubt,
            loaded: Vec::new(),
        };
        if evaluation.chain(&base.id, 0)? && base.drops {
            evaluation.drop(format_args!("the policy of {}", base.id))?;
        }
        Ok(())
    }

    fn refuse(&mut self, cause: Cause, detail: String) -> Result<(), Refusal> {
        let refusal = Refusal::new(cause, detail);
        match &mut self.findings.all {
            Some(all) => all.push(refusal),
            None => return Err(refusal),
        }
        Ok(())
    }

    fn drop(&mut self, place: std::fmt::Arguments<'_>) -> Result<(), Refusal> {
        match self.doubt {
            None => self.refuse(Cause::Firewall, format!("the firewall drops it: {place}")),
            Some(Doubt::Depends(on)) => self.refuse(
                Cause::PerPacketRule,
                format!("the firewall drops packets depending on {on}: {place}"),
            ),
            // Every firewall drops some flows, and that costs the others nothing.
            Some(Doubt::AnyFlow) => Ok(()),
        }
    }

    /// Says whether a packet can come back from the chain without a verdict.
    fn chain(&mut self, id: &ChainId, depth: usize) -> Result<bool, Refusal> {
        let mut returns = false;
        for rule in self.firewall.rules(id)?.iter() {
            self.findings.rules_seen += 1;
            if depth > MAX_DEPTH || self.findings.rules_seen > MAX_RULES {
                return Err(Refusal::new(
                    Cause::Unreadable,
                    format!(
                        "the firewall has over {MAX_RULES} rules or {MAX_DEPTH} nested chains on its way, at {id}"
                    ),
                ));
            }
            if self.is_ruled_out(&rule.expressions)? {
                continue;
            }
            let (verdict, doubt) = self.rule(id, rule)?;
            if verdict != Verdict::Continue {
                self.doubt = self.doubt.max(doubt);
            }
            let goes_on = match &verdict {
                Verdict::Continue => true,
                Verdict::Jump(target) => self.chain(target, depth + 1)?,
                Verdict::Goto(target) => {
                    returns |= self.chain(target, depth + 1)?;
                    false
                }
                Verdict::Return => {
                    returns = true;
                    false
                }
                Verdict::Accept => false,
                Verdict::Drop => {
                    self.drop(format_args!("rule {} of {id}", rule.number))?;
                    false
                }
            };
            if !goes_on && doubt.is_none() {
                return Ok(returns);
            }
        }
        Ok(true)
    }

    /// Whether one of the comparisons that a rule begins with is sure to fail. Lists of bans or
    /// services consist of such rules, and this passes them over without using registers.
    fn is_ruled_out(&mut self, mut expressions: &[Expression]) -> Result<bool, Refusal> {
        use Expression::{Load, Test};
        loop {
            let (field, mask, value);
            (field, mask, value, expressions) = match expressions {
                [
                    Load { field, to },
                    Test(Condition::Masked {
                        field: from,
                        mask,
                        value,
                    }),
                    rest @ ..,
                ] if *from == Field::Register(*to) => (field, mask, value, rest),
                [Test(Condition::Masked { field, mask, value }), rest @ ..] => {
                    (field, mask, value, rest)
                }
                _ => return Ok(false),
            };
            // `notrack` can change what connection tracking says.
            if matches!(field, Field::Register(_) | Field::Conntrack { .. }) {
                return Ok(false);
            }
            let known = self.loaded.iter().position(|(other, _)| other == field);
            if known.is_none() {
                self.loaded.push((*field, self.packet.load(*field)?));
            }
            let (_, found) = &self.loaded[known.unwrap_or(self.loaded.len() - 1)];
            if (found.as_ref()).is_none_or(|found| found.matches(mask, value) == Truth::No) {
                return Ok(true);
            }
        }
    }

    /// The rule's verdict, and why it may not match if that is so.
    fn rule(&mut self, id: &ChainId, rule: &Rule) -> Result<(Verdict, Option<Doubt>), Refusal> {
        let mut doubt = None;
        for expression in &rule.expressions {
            match self.step(id, expression, doubt.max(self.doubt))? {
                Step::Next(Truth::Yes) => {}
                Step::Next(Truth::Maybe(why)) => doubt = doubt.max(Some(self.admissible(why))),
                Step::Next(Truth::No) => break,
                Step::End(verdict) => return Ok((verdict, doubt)),
                Step::Acts(action) => {
                    let detail = format!("a firewall rule {action}: rule {} of {id}", rule.number);
                    self.refuse(Cause::PerPacketRule, detail)?;
                    break;
                }
            }
        }
        Ok((Verdict::Continue, None))
    }

    fn step(
        &mut self,
        id: &ChainId,
        expression: &Expression,
        doubt: Option<Doubt>,
    ) -> Result<Step, Refusal> {
        Ok(match expression {
            Expression::Load { field, to } => match self.packet.load(*field)? {
                Some(value) => self.store(*to, &value),
                None => Step::Next(Truth::No),
            },
            Expression::Immediate { value, to } => self.store(*to, &Value::known(value)),
            Expression::Bitwise {
                from,
                to,
                mask,
                xor,
            } => self.store(*to, &self.register(*from, mask.len()).bitwise(mask, xor)),
            &Expression::SwapBytes {
                from,
                to,
                len,
                size,
            } => self.store(to, &self.register(from, len).swapped(len, size)),
            Expression::Test(condition) => Step::Next(self.test(condition)?),
            Expression::Lookup {
                set,
                from,
                inverted,
                output,
            } => self.look_up(id, set, *from, *inverted, *output)?,
            &Expression::Store { field, from } => {
                let present = self.packet.load(field)?.and_then(|value| value.exact(WORD));
                match present.is_some() && present == self.register(from, WORD).exact(WORD) {
                    true => NEXT,
                    false => Step::Acts("changes the mark of its packets or connection".into()),
                }
            }
            Expression::Notrack if !self.packet.precedes_tracking() => NEXT,
            Expression::Notrack => match doubt {
                Some(Doubt::Depends(_)) => Step::Acts("exempts some packets from tracking".into()),
                Some(Doubt::AnyFlow) => NEXT,
                None => {
                    self.packet.tracking = Tracking::Untracked;
                    NEXT
                }
            },
            Expression::Effect(action) => Step::Acts(action.clone()),
            Expression::Verdict(verdict) => Step::End(verdict.clone()),
        })
    }

    /// Only a survey may leave open which flow it is about.
    fn admissible(&self, doubt: Doubt) -> Doubt {
        match (doubt, &self.findings.all) {
            (Doubt::AnyFlow, None) => Doubt::Depends("something that we cannot know"),
            _ => doubt,
        }
    }

    fn register(&self, from: usize, len: usize) -> Value {
        let bytes = self.registers.iter().copied().enumerate();
        let wanted = bytes.skip(from).take(len);
        let unknown = wanted.clone().filter(|(_, byte)| !byte.is_known());
        let doubt = unknown.map(|(at, _)| self.doubts[at / WORD]).max();
        Value::new(
            wanted.map(|(_, byte)| byte),
            doubt.unwrap_or(Doubt::AnyFlow),
        )
    }

    /// Like the kernel, fills the last word up with zeros.
    fn store(&mut self, to: usize, value: &Value) -> Step {
        let padded = (value.bytes.iter().copied())
            .chain(std::iter::repeat(Byte::exactly(0)))
            .take(value.bytes.len().next_multiple_of(WORD));
        for (at, byte) in (to..MAX_LEN).zip(padded) {
            (self.registers[at], self.doubts[at / WORD]) = (byte, value.doubt);
        }
        NEXT
    }

    /// Puts a question to `len` bytes of a field. It is false of a field that the packet lacks.
    fn ask(
        &mut self,
        field: Field,
        len: usize,
        question: impl FnOnce(Value) -> Truth,
    ) -> Result<Truth, Refusal> {
        let value = match field {
            Field::Register(from) => Some(self.register(from, len)),
            field => self.packet.load(field)?,
        };
        Ok(value.map_or(Truth::No, question))
    }

    fn test(&mut self, condition: &Condition) -> Result<Truth, Refusal> {
        match condition {
            Condition::Masked { field, mask, value } => {
                self.ask(*field, mask.len(), |found| found.matches(mask, value))
            }
            Condition::Range { field, low, high } => {
                self.ask(*field, low.len(), |found| found.within(low, high))
            }
            Condition::Between(field, range) => self.ask(*field, WORD, |found| {
                let number = found.exact(WORD).and_then(|bytes| bytes.try_into().ok());
                number.map_or(Truth::Maybe(found.doubt), |number| {
                    range.contains(&u32::from_ne_bytes(number)).into()
                })
            }),
            Condition::InIpset(index, field) => {
                let value = self.packet.load(*field)?;
                let bytes = value.and_then(|value| value.exact(value.bytes.len()));
                let Some(address) = bytes.as_deref().and_then(crate::netlink::ip) else {
                    return Ok(Truth::Maybe(Doubt::AnyFlow));
                };
                Ok(self.in_ipset(*index, address))
            }
            Condition::Varies(on) => Ok(Truth::Maybe(Doubt::Depends(on))),
            Condition::Not(condition) => Ok(!self.test(condition)?),
            Condition::All(all) => all.iter().try_fold(Truth::Yes, |truth, next| match truth {
                Truth::No => Ok(truth),
                _ => Ok(truth.and(self.test(next)?)),
            }),
            Condition::Any(any) => {
                any.iter().try_fold(
                    Truth::No,
                    |truth, next| Ok(!(!truth).and(!self.test(next)?)),
                )
            }
        }
    }

    fn in_ipset(&mut self, index: u16, address: IpAddr) -> Truth {
        // The kernel announces no change to an ipset.
        self.findings.is_volatile = true;
        let Firewall { ipsets, socket, .. } = &mut *self.firewall;
        let found = socket
            .get()
            .ok()
            .and_then(|socket| ipsets.contains(socket, index, address));
        found.map_or(Truth::Maybe(Doubt::Depends("an ipset")), Truth::from)
    }

    fn look_up(
        &mut self,
        id: &ChainId,
        set: &str,
        from: usize,
        inverted: bool,
        output: LookupOutput,
    ) -> Result<Step, Refusal> {
        let key = self.register(from, MAX_LEN);
        self.firewall.fetched = true;
        let Firewall {
            nftables, socket, ..
        } = &mut *self.firewall;
        let socket = socket.get()?;
        let info = nftables.set(socket, &id.table, set)?;
        self.findings.is_volatile |= info.is_dynamic;
        if info.acts_on_packets {
            return Ok(Step::Acts("has a set with a limit or a quota".into()));
        }
        let Some(key) = key.exact(info.key_len) else {
            let doubt = self.admissible(self.register(from, info.key_len).doubt);
            return Ok(match (output, doubt) {
                (LookupOutput::None, _) | (LookupOutput::Verdict, Doubt::AnyFlow) => {
                    Step::Next(Truth::Maybe(doubt))
                }
                (LookupOutput::Verdict, Doubt::Depends(on)) => {
                    Step::Acts(format!("chooses its verdict by {on}"))
                }
                (LookupOutput::Register(to), _) => {
                    self.store(to, &Value::unknown(info.data_len, doubt));
                    Step::Next(Truth::Maybe(doubt))
                }
            });
        };
        let Membership::Present(element) = nftables.element(socket, &id.table, set, key)? else {
            return Ok(Step::Next(inverted.into()));
        };
        Ok(match (element, output) {
            (Element::Stateful, _) => Step::Acts("has a set with a limit or a quota".into()),
            _ if inverted => Step::Next(Truth::No),
            (Element::Verdict(verdict), LookupOutput::Verdict) => Step::End(verdict),
            (Element::Data(data), LookupOutput::Register(to)) => {
                self.store(to, &Value::known(&data))
            }
            _ => NEXT,
        })
    }
}
