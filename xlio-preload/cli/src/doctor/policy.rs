//! What the host's firewall, IPsec and traffic control will keep on the kernel.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use xlio_host::policy::{Admission, Cause, Refusal};

/// Findings that are printed for one interface. JSON has them all.
const MAX_LINES: usize = 12;

/// The findings for each interface, by its index.
#[derive(Default)]
pub struct Survey(BTreeMap<u32, Vec<Refusal>>);

impl Survey {
    pub fn of(process: Option<u32>, interfaces: impl Iterator<Item = u32>) -> Self {
        let mut admission = Admission::for_process(process).map_err(Refusal::from);
        let survey = |index| match &mut admission {
            Ok(admission) => (index, admission.survey(index)),
            Err(refusal) => (index, vec![refusal.clone()]),
        };
        Self(interfaces.map(survey).collect())
    }

    fn findings(&self, interface: u32) -> &[Refusal] {
        self.0.get(&interface).map_or(&[], Vec::as_slice)
    }

    pub fn to_text(&self, interface: u32) -> String {
        let findings = self.findings(interface);
        let describe = |refusal: &Refusal| match refusal.cause {
            Cause::FirstPackets | Cause::RejectRoute | Cause::Unreadable => refusal.to_string(),
            _ => format!("a flow stays on the kernel if {refusal}"),
        };
        let mut lines: Vec<_> = findings.iter().take(MAX_LINES).map(describe).collect();
        match findings.len().saturating_sub(MAX_LINES) {
            _ if findings.is_empty() => lines.push("nothing filters".into()),
            0 => {}
            more => lines.push(format!("and {more} more, which --json lists")),
        }
        lines
            .iter()
            .map(|line| format!("  policy  {line}\n"))
            .collect()
    }

    pub fn to_json(&self, interface: u32) -> Value {
        let finding = |it: &Refusal| json!({"cause": it.cause.name(), "detail": it.detail});
        self.findings(interface).iter().map(finding).collect()
    }
}
