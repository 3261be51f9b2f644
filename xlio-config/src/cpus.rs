//! Sets of CPUs, written as a list or a mask.

use config::{Value, ValueKind};

use crate::spec::Spec;
use crate::value::{Invalid, Setting, Shape, text};

/// The size of the C library's `cpu_set_t`.
const MAX_CPUS: usize = 1024;

/// CPU numbers below 1024, ascending and distinct. Empty means that any CPU will do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(Vec<usize>);

impl std::ops::Deref for CpuList {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

fn mark(text: &str, chosen: &mut [bool; MAX_CPUS]) -> Option<()> {
    let text = text.trim().to_ascii_lowercase();
    if text == "-1" || text.is_empty() {
        return Some(());
    }
    if let Some(mask) = text.strip_prefix("0x") {
        for (position, digit) in mask.chars().rev().enumerate() {
            let digit = digit.to_digit(16)?;
            for bit in (0..4).filter(|bit| digit >> bit & 1 == 1) {
                *chosen.get_mut(4 * position + bit)? = true;
            }
        }
        return chosen.contains(&true).then_some(());
    }
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        chosen
            .get_mut(first..=last)
            .filter(|cpus| !cpus.is_empty())?
            .fill(true);
    }
    Some(())
}

impl Setting for CpuList {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        let items = match &raw.kind {
            ValueKind::Array(items) => items,
            _ => std::slice::from_ref(raw),
        };
        let mut chosen = [false; MAX_CPUS];
        for item in items {
            mark(text(item)?, &mut chosen).ok_or(Invalid::NotAllowed)?;
        }
        self.0 = (0..MAX_CPUS).filter(|&cpu| chosen[cpu]).collect();
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Cpus
    }

    fn to_json(&self) -> serde_json::Value {
        if self.is_empty() {
            return "-1".into();
        }
        self.iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join(",")
            .into()
    }
}
