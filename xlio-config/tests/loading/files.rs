//! Files: stored ones, as people save them, with mistakes, and at their limits.

use serde_json::Value;
use xlio_config::{CongestionControl, keys, load_file};

use crate::{file, variables};

const CLEAN: &str = r#"{
  "acceleration_control": { "interfaces": ["eth0", "eth1:xdp"] },
  "network": { "protocols": { "tcp": {
    "wmem": 2097152,
    "quickack": true,
    "congestion_control": "lwip"
  } } }
}"#;

fn file_error(contents: impl AsRef<[u8]>) -> String {
    let file = file(contents);
    load_file(&file)
        .unwrap_err()
        .to_string()
        .replace(file.path().to_str().unwrap(), "FILE")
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
    let stored = include_str!("../samples/settings.json");
    let settings = load_file(file(stored)).unwrap().settings;
    assert_kept(&stored.parse().unwrap(), &settings.to_json(), "");

    let keys = keys();
    for line in include_str!("../samples/variables.txt").lines() {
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
fn a_missing_rule_file_only_warns_as_upstream_has_it() {
    let missing = ("XLIO_CONFIG_FILE", "/nonexistent/libxlio.%d.conf");
    assert!(variables(&[missing]).unwrap().warnings[0].contains("so no rules apply"));
    assert!(variables(&[missing, ("XLIO_USE_NEW_CONFIG", "1")]).is_err());
}
