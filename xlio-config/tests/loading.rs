//! Layers, spellings, files and mistakes.

use std::collections::HashSet;
use std::io::Write;

use serde_json::Value;
use tempfile::NamedTempFile;
use xlio_config::settings::{Profile, Toggle};
use xlio_config::{
    Backend, CongestionControl, Loaded, LogLevel, Settings, keys, load_file, load_from,
};

const WMEM: &str = "network.protocols.tcp.wmem";
const CLEAN: &str = r#"{
  "acceleration_control": { "interfaces": ["eth0", "eth1:xdp"] },
  "network": { "protocols": { "tcp": {
    "wmem": 2097152,
    "quickack": true,
    "congestion_control": "lwip"
  } } }
}"#;

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file
}

/// Names an empty file, so that the machine's own in /etc stay out.
fn variables(pairs: &[(&str, &str)]) -> Result<Loaded, String> {
    load_from(
        [("XLIO_CONFIG_FILE", "/dev/null")]
            .iter()
            .chain(pairs)
            .copied(),
    )
    .map_err(|error| error.to_string())
}

fn inline(text: &str) -> Result<Settings, String> {
    variables(&[("XLIO_INLINE_CONFIG", text)]).map(|loaded| loaded.settings)
}

fn file_error(contents: impl AsRef<[u8]>) -> String {
    let file = file(contents);
    load_file(&file)
        .unwrap_err()
        .to_string()
        .replace(file.path().to_str().unwrap(), "FILE")
}

#[test]
fn each_layer_wins_over_those_below() {
    let file = file(CLEAN.replace("2097152", "3"));
    let path = file.path().to_str().unwrap();
    let layers = [
        (("XLIO_USE_NEW_CONFIG", "1"), 4 << 20, "default".to_owned()),
        (("XLIO_SPEC", "nginx"), 2 << 20, "profile nginx".to_owned()),
        (("XLIO_CONFIG_FILE", path), 3, format!("{path}:4")),
        (
            ("XLIO_TCP_SEND_BUFFER_SIZE", "4"),
            4,
            "XLIO_TCP_SEND_BUFFER_SIZE".to_owned(),
        ),
        (
            ("XLIO_INLINE_CONFIG", "wmem=5"),
            5,
            "XLIO_INLINE_CONFIG".to_owned(),
        ),
    ];
    let mut environment = Vec::new();
    for (variable, value, origin) in layers {
        environment.push(variable);
        let loaded = variables(&environment).unwrap();
        assert_eq!(
            (
                loaded.settings.network.protocols.tcp.wmem,
                loaded.origin(WMEM)
            ),
            (value, Some(&*origin))
        );
        assert_eq!(loaded.warnings, [""; 0]);
    }
}

#[test]
fn a_higher_layer_replaces_a_list() {
    let file = file(CLEAN);
    for (value, expected) in [
        ("ib0:PACKET", vec![("ib0", Some(Backend::Packet))]),
        ("", vec![]),
    ] {
        let loaded = variables(&[
            ("XLIO_CONFIG_FILE", file.path().to_str().unwrap()),
            ("XLIO_INTERFACES", value),
        ]);
        let interfaces = loaded.unwrap().settings.acceleration_control.interfaces;
        assert_eq!(
            interfaces
                .iter()
                .map(|each| (&*each.name, each.backend))
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[test]
fn every_key_loads_from_every_source() {
    let keys = keys();
    let ours = [
        "interfaces",
        "adopt_after",
        "always_adopt",
        "local",
        "keeper",
    ]
    .map(|name| format!("acceleration_control.{name}"));
    let more = [
        "monitor.capture.file_path",
        "network.protocols.tcp.autocork",
        "performance.threading.worker_policy",
        "performance.threading.worker_cpus",
        "acceleration_control.find_adapters",
        "hardware_features.relaxed_ordering",
    ];
    let ours = [&ours[..], &more.map(String::from)].concat();
    assert_eq!(
        keys.iter()
            .filter(|key| !ours.iter().any(|name| name == key.name()))
            .count(),
        125
    );
    let defaults = Settings::default().to_json();
    let mut seen = HashSet::new();
    for key in keys
        .iter()
        .filter(|key| key.name() != "acceleration_control.rules")
    {
        let value = defaults
            .pointer(&format!("/{}", key.name().replace('.', "/")))
            .unwrap();
        let text = value
            .as_str()
            .map_or_else(|| value.to_string().replace("[]", ""), str::to_owned);
        let pair = format!("{}={text}", key.name());
        for source in [("XLIO_INLINE_CONFIG", &*pair)]
            .into_iter()
            .chain(key.variable().map(|name| (name, &*text)))
        {
            let loaded = variables(&[source]).unwrap();
            assert_eq!(
                (loaded.origin(key.name()), &loaded.settings),
                (Some(source.0), &Settings::default())
            );
            assert!(loaded.warnings.is_empty(), "{pair}");
        }
        assert!(key.variable().is_none_or(|variable| seen.insert(variable)));
    }
}

#[test]
fn every_profile_loads_quietly_and_survives_a_round_trip() {
    for name in [
        "none",
        "latency",
        "ultra_latency",
        "nginx",
        "nginx_dpu",
        "nvme_bf3",
    ] {
        let loaded = variables(&[("XLIO_SPEC", name), ("XLIO_INTERFACES", "a,b:xdp")]).unwrap();
        assert_eq!(loaded.warnings, [""; 0]);
        assert_eq!(
            load_file(file(loaded.settings.to_json().to_string()))
                .unwrap()
                .settings,
            loaded.settings
        );
    }
    assert_eq!(
        inline("spec=latency")
            .unwrap()
            .performance
            .polling
            .iomux
            .poll_usec,
        -1
    );
    let implied = inline("workers_num=4").unwrap();
    assert_eq!(
        (implied.profiles.spec, implied.network.protocols.tcp.wmem),
        (Profile::Nginx, 2 << 20)
    );
    assert_eq!(
        inline("workers_num=4, spec=none").unwrap().profiles.spec,
        Profile::None
    );
}

#[test]
fn stored_settings_and_variables_still_load() {
    fn assert_kept(stored: &Value, now: &Value, path: &str) {
        match stored.as_object() {
            Some(section) => section.iter().for_each(|(name, value)| {
                assert_kept(value, &now[name], &format!("{path}/{name}"))
            }),
            None => assert_eq!(stored, now, "{path}"),
        }
    }
    let stored = include_str!("samples/settings.json");
    let settings = load_file(file(stored)).unwrap().settings;
    assert_kept(&stored.parse().unwrap(), &settings.to_json(), "");

    let keys = keys();
    for line in include_str!("samples/variables.txt").lines() {
        let (variable, name) = line.split_once(' ').unwrap();
        let key = keys.iter().find(|key| key.name() == name);
        assert_eq!(key.and_then(|key| key.variable()), Some(variable));
    }
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let clean = load_file(file(CLEAN)).unwrap().settings;
    let tcp = &clean.network.protocols.tcp;
    assert_eq!(
        (tcp.wmem, tcp.quickack, tcp.congestion_control),
        (2 << 20, true, CongestionControl::Reno)
    );
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{CLEAN}")
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    let mut forms: Vec<Vec<u8>> = vec![
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [utf16(u16::to_le_bytes), b"\n".into()].concat(),
        format!("\u{feff}{CLEAN}").into(),
        format!("# mine\n/* {{ */ // [\n{CLEAN}\n\n").into(),
        [b"// caf\xe9\n", CLEAN.as_bytes()].concat(),
    ];
    for (from, to) in [
        ("\n", "\r\n"),
        ("\n", " // note\r"),
        ("\"lwip\"", "\"LWIP\","),
        ("\"lwip\"", "0"),
        ("2097152", "\"2mb\""),
        ("2097152", "\"2 MiB\""),
        ("2097152", "\"2048K\""),
        ("2097152", "\"0x200000\""),
        ("2097152", "2097152.0"),
        ("true", "\"On\""),
        ("true", "1"),
        ("[\"eth0\", \"eth1:xdp\"]", "\"eth0, eth1:XDP\""),
        ("{\n  \"acc", "{ \"$schema\": \"x\", \"acc"),
    ] {
        assert!(CLEAN.contains(from));
        forms.push(CLEAN.replace(from, to).into());
    }
    for form in forms {
        assert_eq!(
            load_file(file(&form)).unwrap().settings,
            clean,
            "{}",
            form.escape_ascii()
        );
    }
}

#[test]
fn mistakes_in_files_name_the_line_and_the_cure() {
    for (from, to, expected) in [
        (
            "wmem",
            "wmen",
            r#"FILE:4: unknown key "network.protocols.tcp.wmen"; the nearest is network.protocols.tcp.wmem"#,
        ),
        (
            "\"tcp\"",
            "\"tpc\"",
            r#"FILE:3: unknown key "network.protocols.tpc"; the nearest is network.protocols.tcp"#,
        ),
        ("quickack", "mtu", "the nearest is network.protocols.ip.mtu"),
        (
            "quickack",
            "nodelay",
            "FILE:5: network.protocols.tcp.nodelay is a section; set a key in it, such as",
        ),
        (
            "\"quickack\": true",
            "\"wmem\": 1",
            "FILE:5: network.protocols.tcp.wmem is already set by FILE:4",
        ),
        (
            "lwip",
            "bbr",
            r#""bbr" is not valid; allowed: lwip (0), cubic (1), disable (2)"#,
        ),
        (
            "true",
            "null",
            "FILE:5: network.protocols.tcp.quickack: null is not valid; allowed: true or false",
        ),
        ("true", "2", "allowed: true or false"),
        (
            "xdp",
            "dpdk",
            r#"FILE:2: acceleration_control.interfaces: "dpdk" is not a back end"#,
        ),
        ("\"quickack\":", "\"quickack\"", "FILE:5: invalid JSON"),
        ("lwip", "\\u001b[2J\\n", r#""\u{1b}[2J\n" is not valid"#),
    ] {
        let error = file_error(CLEAN.replace(from, to));
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(file_error("[]"), "FILE:1: the top level must be an object");
    assert!(file_error(b"{\"monitor.log.file_path\": \"caf\xe9\"}").ends_with("not UTF-8 text"));
    let missing = variables(&[("XLIO_CONFIG_FILE", "/nonexistent/%d.json")]).unwrap_err();
    assert!(
        missing.starts_with(&format!(
            "/nonexistent/{}.json: cannot read",
            std::process::id()
        )),
        "{missing}"
    );
}

#[test]
fn limits_are_exact() {
    let padded = |length: usize| "{}".to_owned() + &" ".repeat(length - 2);
    assert!(load_file(file(padded(1 << 20))).is_ok());
    assert!(file_error(padded((1 << 20) + 1)).contains("1 MiB"));
    assert!(
        load_file("/dev/zero")
            .unwrap_err()
            .to_string()
            .contains("1 MiB")
    );
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    assert!(file_error(nested(32)).contains("top level"));
    assert!(file_error(nested(33)).contains("32 levels"));
    assert!(file_error(nested(400_000)).contains("32 levels"));
}

#[test]
fn damaged_files_never_panic_and_errors_stay_one_line() {
    let mut random = fastrand::Rng::with_seed(1);
    let rules = "application-id r* *\nuse os tcp_client [fd00::]/8:1-2:10.0.0.0/8:*\n";
    for round in 0..3000 {
        let mut bytes = [CLEAN, rules][round % 2].as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() {
                random.u8(..)
            } else {
                bytes[random.usize(..bytes.len())]
            };
        }
        if let Err(error) = load_file(file(&bytes)) {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
}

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
        "ADOPT_AFTER ALWAYS_ADOPT CAPTURE FIND_ADAPTERS INTERFACES KEEPER LOCAL TCP_AUTOCORK WORKER_CPUS WORKER_POLICY"
    );
}

#[test]
fn variables_keep_their_legacy_meanings() {
    let pairs = [
        ("XLIO_TRACELEVEL", "4"),
        ("XLIO_MEM_ALLOC_TYPE", "ANON"),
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
    assert!(!settings.core.resources.hugepages.enable && settings.network.protocols.tcp.quickack);
    assert_eq!(settings.core.resources.memory_limit, 256 << 20);
    assert_eq!(settings.monitor.log.path_for(7), Some("/log/7.%d".into()));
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

#[test]
fn a_missing_rule_file_only_warns_as_upstream_has_it() {
    let missing = ("XLIO_CONFIG_FILE", "/nonexistent/libxlio.%d.conf");
    assert!(variables(&[missing]).unwrap().warnings[0].contains("so no rules apply"));
    assert!(variables(&[missing, ("XLIO_USE_NEW_CONFIG", "1")]).is_err());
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
