//! How values and keys may be spelled.

use xlio_config::settings::Toggle;
use xlio_config::{Loaded, LogLevel, load_file};

use crate::{file, inline, variables};

#[test]
fn sizes_are_exact_or_refused() {
    let wmem = |text: &str| {
        inline(&format!("wmem={text}"))
            .ok()
            .map(|settings| settings.network.protocols.tcp.wmem)
    };
    for (text, bytes) in [
        ("7", 7),
        ("7 B", 7),
        ("1.5G", 3 << 29),
        ("0.25 MiB", 1 << 18),
        ("1TB", 1 << 40),
    ] {
        assert_eq!(wmem(text), Some(bytes), "{text}");
    }
    for text in [
        "",
        "-1",
        "-1k",
        "1.000",
        "1.000k",
        "1,000",
        "2 mbit",
        "k",
        "99999999T",
        "1e3",
        "1.5",
    ] {
        assert_eq!(wmem(text), None, "{text}");
    }
}

#[test]
fn inline_settings_take_tails_lists_and_both_separators() {
    let settings = inline(
        " mtu = 1400 , cpu_affinity=0,2,4-5,tcp.3t_rules=on; interfaces=a,b:xdp; app_id=' x ';",
    )
    .unwrap();
    assert_eq!(settings.network.protocols.ip.mtu, 1400);
    assert_eq!(*settings.performance.threading.cpu_affinity, [0, 2, 4, 5]);
    assert!(settings.performance.steering_rules.tcp.three_tuple_rules);
    assert_eq!(
        (
            settings.acceleration_control.interfaces.len(),
            &*settings.acceleration_control.app_id
        ),
        (2, "x")
    );
    assert_eq!(
        *inline("cpu_affinity=0x101")
            .unwrap()
            .performance
            .threading
            .cpu_affinity,
        [0, 8]
    );
    assert_eq!(
        inline("monitor.exit_report=on")
            .unwrap()
            .monitor
            .report
            .mode,
        Toggle::Enable
    );
    for (text, expected) in [
        (
            "3t_rules=1",
            "could be performance.steering_rules.tcp.3t_rules, performance.steering_rules.udp.3t_rules",
        ),
        (
            "nodelay=true",
            "nearest is network.protocols.tcp.nodelay.enable",
        ),
        ("tso=off", "nearest is hardware_features.tcp.tso.enable"),
        ("XLIO_MTU=1", "nearest is network.protocols.ip.mtu"),
        ("mem=1", "the nearest is network.protocols.tcp.wmem"),
        ("mtu", "is not KEY=VALUE"),
        ("mtu=1;ip.mtu=2", "already set"),
        ("mtu=9001", "allowed: an integer from 0 to 9000"),
        ("strides_num=1000", "a power of two"),
        ("cpu_affinity=1024", "allowed: a list"),
        ("cpu_affinity=3-2", "allowed: a list"),
        ("interfaces=a,a:xdp", "named twice"),
        ("interfaces=a b", "separate names with commas"),
    ] {
        let error = inline(text).unwrap_err();
        assert!(
            error.starts_with("XLIO_INLINE_CONFIG: ") && error.contains(expected),
            "{error}"
        );
    }
}

#[test]
fn variables_keep_their_legacy_meanings() {
    let pairs = [
        ("XLIO_TRACELEVEL", "4"),
        ("XLIO_MEM_ALLOC_TYPE", "HUGE"),
        ("XLIO_TCP_QUICKACK", "7"),
        ("XLIO_MTU", ""),
        ("XLIO_MEMORY_LIMIT", "0"),
        ("XLIO_LOG_FILE", "/log/%d.%d"),
    ];
    let settings = variables(&pairs).unwrap().settings;
    assert_eq!(
        (settings.monitor.log.level, settings.monitor.log.details),
        (LogLevel::Debug, 2)
    );
    assert_eq!(
        inline("log.level=4").unwrap().monitor.log.level,
        LogLevel::Details
    );
    assert!(settings.core.resources.hugepages.enable && settings.network.protocols.tcp.quickack);
    assert_eq!(settings.core.resources.memory_limit, 256 << 20);
    assert_eq!(settings.monitor.log.path_for(7), Some("/log/7.%d".into()));
}

#[test]
fn relaxed_ordering_is_off_and_has_two_names_of_each_kind() {
    let is_on = |loaded: Loaded| {
        assert_eq!(loaded.warnings, [""; 0]);
        loaded.settings.hardware_features.relaxed_ordering
    };
    let (first, second) = ("XLIO_RELAXED_ORDERING", "XLIO_ENABLE_RELAXED_ORDERING");
    assert!(!is_on(variables(&[]).unwrap()));
    assert!(!is_on(variables(&[(first, "0"), (second, "1")]).unwrap()));
    for setting in [
        (first, "1"),
        (second, "1"),
        (
            "XLIO_INLINE_CONFIG",
            "hardware_features.relaxed_ordering=true",
        ),
        (
            "XLIO_INLINE_CONFIG",
            "hardware_features.memory_registration.relaxed_ordering=true",
        ),
    ] {
        assert!(is_on(variables(&[setting]).unwrap()), "{setting:?}");
    }
    for text in [
        r#"{"hardware_features": {"relaxed_ordering": true}}"#,
        r#"{"hardware_features": {"memory_registration": {"relaxed_ordering": true}}}"#,
    ] {
        assert!(is_on(load_file(file(text).path()).unwrap()), "{text}");
    }
}
