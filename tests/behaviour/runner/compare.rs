//! Running a topic everywhere, and reporting what differs from the kernel.

use std::collections::HashMap;
use std::sync::Mutex;
use std::{env, thread};

use anyhow::{Result, ensure};
use xlio_tests::require_root;

use crate::catalogue::{Case, cases};
use crate::evidence::{self, PathNotTaken};
use crate::session::{self, Record, Side};
use crate::setup::{self, Setup};

/// Cases mostly wait, so more run at once than there are cores.
const WORKERS: usize = 4;
const LINES_SHOWN: usize = 8;
/// Further runs for a case that gave the kernel's results, but ended before its socket had moved.
const FURTHER_RUNS: usize = 3;

/// By the names of the set-up and the case.
type Records<'a> = HashMap<(&'static str, &'a str), Record>;

/// Whether `variable` is unset, or lists a prefix of `name`.
fn selected(variable: &str, name: &str) -> bool {
    env::var(variable).map_or(true, |list| {
        list.split(',').any(|prefix| name.starts_with(prefix))
    })
}

pub fn topic(topic: &str) {
    let mut cases: Vec<_> = cases().iter().filter(|case| case.topic == topic).collect();
    assert!(!cases.is_empty(), "{topic} has no cases");
    cases.retain(|case| selected("BEHAVIOUR_CASES", &case.name));
    cases.retain(|case| !case.is("SETUID") || require_root(&case.name));
    let mut setups = setup::ALL.to_vec();
    setups.retain(|setup| selected("BEHAVIOUR_PATHS", setup.name) && setup.subject.is_testable());
    let mut records = run_all(&setups, &cases);
    for setup in setups.iter().filter(|setup| setup.adoption_is_a_race()) {
        for case in cases.iter().filter(|case| setup.suits(case)) {
            repeat_until_path_is_taken(case, *setup, &mut records);
        }
    }

    let mut failures = Vec::new();
    for case in cases {
        let mut shown = false;
        for setup in setups.iter().filter(|setup| setup.suits(case)) {
            let [expected, actual] =
                [setup.reference(), *setup].map(|setup| &records[&(setup.name, &*case.name)]);
            if env::var_os("BEHAVIOUR_NOTES").is_some() {
                let notes = actual
                    .subject
                    .log
                    .lines()
                    .filter(|it| it.starts_with("## "));
                notes.for_each(|note| eprintln!("{} on {}: {note}", case.name, setup.name));
            }
            if let Err(error) = judge(case, *setup, expected, actual) {
                eprintln!("FAILED {} on {}: {error}", case.name, setup.name);
                if !std::mem::replace(&mut shown, true) {
                    show_logs(if expected.is_complete() {
                        actual
                    } else {
                        expected
                    });
                }
                failures.push(format!("{}@{}", case.name, setup.name));
            }
        }
    }
    assert!(
        failures.is_empty(),
        "{} runs differ from the kernel",
        failures.len()
    );
}

/// A run that differs from the kernel is never repeated.
fn repeat_until_path_is_taken<'a>(case: &'a Case, setup: Setup, records: &mut Records<'a>) {
    let [reference, own] = [setup.reference(), setup].map(|setup| (setup.name, &*case.name));
    for _ in 0..FURTHER_RUNS {
        let verdict = judge(case, setup, &records[&reference], &records[&own]);
        if !verdict.is_err_and(|error| error.is::<PathNotTaken>()) {
            return;
        }
        records.insert(own, session::run(setup, &[case]).unwrap().remove(0));
    }
}

fn run_all<'a>(setups: &[Setup], cases: &[&'a Case]) -> Records<'a> {
    let mut setups = setups.to_vec();
    for reference in setups.clone().into_iter().map(Setup::reference) {
        if !setups.contains(&reference) {
            setups.push(reference);
        }
    }
    let mut batches = Vec::new();
    for setup in setups {
        let suited = cases.iter().copied().filter(|case| setup.suits(case));
        let (alone, together): (Vec<_>, Vec<_>) = suited.partition(|case| case.needs_own_hosts());
        batches.push((setup, together));
        batches.extend(alone.into_iter().map(|case| (setup, vec![case])));
    }
    let (batches, records) = (Mutex::new(batches), Mutex::new(HashMap::new()));
    let next = || batches.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                while let Some((setup, cases)) = next() {
                    let done = session::run(setup, &cases).unwrap();
                    let keys = cases.iter().map(|case| (setup.name, &*case.name));
                    records.lock().unwrap().extend(keys.zip(done));
                }
            });
        }
    });
    records.into_inner().unwrap()
}

fn judge(case: &Case, setup: Setup, expected: &Record, actual: &Record) -> Result<()> {
    ensure!(expected.is_complete(), "the case fails on the kernel");
    evidence::check_counters(case, &expected.subject.log, setup.reference().subject)?;
    same("subject", &expected.subject, &actual.subject)?;
    same("peer", &expected.peer, &actual.peer)?;
    ensure!(actual.is_complete(), "the case did not complete");
    let log = &actual.subject.log;
    evidence::check_log(case, log, setup.subject, setup.adopt_after != 0)?;
    evidence::check_counters(case, log, setup.subject)
}

fn same(who: &str, expected: &Side, actual: &Side) -> Result<()> {
    let [expected, actual] =
        [expected, actual].map(|side| side.transcript.lines().collect::<Vec<_>>());
    let differences: Vec<_> = (0..expected.len().max(actual.len()))
        .filter(|&index| expected.get(index) != actual.get(index))
        .take_while(|&index| index <= actual.len())
        .take(LINES_SHOWN / 2)
        .map(|index| {
            let [kernel, ours] =
                [&expected, &actual].map(|lines| lines.get(index).unwrap_or(&"(nothing)"));
            format!("\n    kernel: {kernel}\n      ours: {ours}")
        })
        .collect();
    ensure!(
        differences.is_empty(),
        "the {who} differs{}",
        differences.concat()
    );
    Ok(())
}

fn show_logs(record: &Record) {
    for (who, side) in [("subject", &record.subject), ("peer", &record.peer)] {
        for text in [&side.transcript, &side.log] {
            let lines: Vec<_> = text.lines().collect();
            for line in &lines[lines.len().saturating_sub(LINES_SHOWN)..] {
                eprintln!("  {who}| {line}");
            }
        }
    }
}
