//! What is only warned of, and never stops a program.

use xlio_config::{Settings, keys, load_file};

use crate::{file, inline, variables};

#[test]
fn upstreams_variables_and_settings_without_effect_never_stop_a_program() {
    let loaded = variables(&[
        ("XLIO_MTU", "12000"),
        ("XLIO_SPEC", "nvme_bf2"),
        ("XLIO_STRQ_NUM_STRIDES", "3000"),
        ("XLIO_INLINE_CONFIG", "fork_support=perhaps"),
    ])
    .unwrap();
    let expected = inline("mtu=9000;strides_num=2048").unwrap();
    assert_eq!(loaded.settings, expected);
    let endings = [
        "9000 is used",
        "it is ignored",
        "2048 is used",
        "would have no effect",
    ];
    assert_eq!(
        loaded.warnings.len(),
        endings.len(),
        "{:?}",
        loaded.warnings
    );
    for (warning, ending) in loaded.warnings.iter().zip(endings) {
        assert!(warning.ends_with(ending), "{warning}");
    }
    let stops = |variable: &&str| {
        let values = ["-7", "99999999999999999999", "4294967297", "3", "\u{fffd}"];
        values
            .iter()
            .any(|value| variables(&[(variable, value)]).is_err())
    };
    let keys = keys();
    let mut strict: Vec<_> = keys
        .iter()
        .filter_map(|key| key.variable())
        .filter(stops)
        .collect();
    strict.sort();
    assert_eq!(
        strict.join(" ").replace("XLIO_", ""),
        "ADOPT_AFTER ALWAYS_ADOPT CAPTURE CHECK_INLINE_CALLS FIND_ADAPTERS INTERFACES KEEPER LOCAL TCP_AUTOCORK WORKER_CPUS WORKER_POLICY"
    );
}

#[test]
fn warnings_and_the_summary_say_what_was_set() {
    let pairs = [
        ("XLIO_INTERFACE", "eth0"),
        ("XLIO_FORK", "1"),
        ("XLIO_INLINE_CONFIG", "fork_support=0, mss=99"),
    ];
    let loaded = variables(&pairs).unwrap();
    assert_eq!(
        loaded.warnings,
        [
            r#"unknown variable "XLIO_INTERFACE" is ignored; the nearest is XLIO_INTERFACES"#,
            "XLIO_INLINE_CONFIG: core.syscall.fork_support is accepted, no effect: fork is always supported",
        ]
    );
    assert_eq!(
        loaded.summary(),
        [
            "core.syscall.fork_support = false (XLIO_INLINE_CONFIG)",
            "network.protocols.tcp.mss = 99 (XLIO_INLINE_CONFIG)"
        ]
    );
}

#[test]
fn settings_without_effect_get_one_warning_and_only_if_they_are_changed() {
    let saved = file(Settings::default().to_json().to_string());
    assert_eq!(load_file(saved).unwrap().warnings, [""; 0]);
    let pairs = [
        ("XLIO_FORK", "0"),
        ("XLIO_QUICK_START", "1"),
        ("XLIO_HANDLE_SIGSEGV", "0"),
    ];
    assert_eq!(
        variables(&pairs).unwrap().warnings,
        [
            "2 settings are accepted, no effect: core.quick_init (XLIO_QUICK_START), \
          core.syscall.fork_support (XLIO_FORK); the configuration manual says why"
        ]
    );
}
