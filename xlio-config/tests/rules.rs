//! Acceleration rules, in both forms.

use xlio_config::Role::{TcpClient, TcpServer, UdpConnect, UdpReceiver, UdpSender};
use xlio_config::{Settings, load_file};

const RULES: &str = "# For every program.
use os udp_connect *:53

application-id redis-[sb]* *
use xlio tcp_server *:6379   # the first match wins
USE OS TCP_SERVER *:*
use os tcp_client 10.0.0.0/8:5000-5999:192.168.1.1:*
use os udp_sender [fd00::]/8 : *
use os udp_receiver 239.1.1.1:*

application-id * blue
use os tcp_client [::ffff:198.18.0.0]/120:80
";

fn load(contents: &str) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    load_file(&file)
        .map(|loaded| loaded.settings)
        .map_err(|error| error.to_string())
}

#[test]
fn the_first_match_decides_in_both_forms() {
    let from_rule_file = load(RULES).unwrap();
    assert_eq!(
        load(&from_rule_file.to_json().to_string()).unwrap(),
        from_rule_file
    );
    assert_eq!(
        load(&format!("\u{feff}{}", RULES.replace('\n', "\r\n"))).unwrap(),
        from_rule_file
    );
    let rules = from_rule_file.rules_for("/usr/bin/redis-server");
    for (role, first, second, allowed) in [
        (UdpConnect, "[fd00::1]:53", None, false),
        (UdpConnect, "10.0.0.1:54", None, true),
        (TcpServer, "0.0.0.0:6379", None, true),
        (TcpServer, "[::]:6380", None, false),
        (TcpClient, "10.9.9.9:5000", Some("192.168.1.1:1"), false),
        (TcpClient, "[::ffff:10.9.9.9]:5999", None, false),
        (TcpClient, "10.9.9.9:5000", Some("192.168.1.2:1"), true),
        (TcpClient, "10.9.9.9:6000", None, true),
        (TcpClient, "11.0.0.0:5000", None, true),
        (UdpSender, "[fdff::1]:1", None, false),
        (UdpSender, "[fe80::1]:1", None, true),
        (UdpSender, "239.1.1.1:1", None, true),
        (UdpReceiver, "239.1.1.1:1", None, false),
    ] {
        let verdict = rules.allows(
            role,
            first.parse().unwrap(),
            second.map(|local| local.parse().unwrap()),
        );
        assert_eq!(verdict, allowed, "{role:?} {first} {second:?}");
    }
}

#[test]
fn groups_follow_the_program_and_its_id() {
    let mut settings = load(RULES).unwrap();
    let web = "198.18.0.2:80".parse().unwrap();
    assert!(settings.rules_for("redis-cli").allows(TcpServer, web, None));
    for (id, allowed) in [("red", true), ("blue", false), ("*", false)] {
        settings.acceleration_control.app_id = id.into();
        assert_eq!(
            settings.rules_for("curl").allows(TcpClient, web, None),
            allowed
        );
    }
    settings.acceleration_control.default_acceleration = false;
    assert!(!settings.rules_for("curl").allows(TcpServer, web, None));
    assert!(settings.rules_for("redis-server").allows(
        TcpServer,
        "[::]:6379".parse().unwrap(),
        None
    ));
}

#[test]
fn a_bad_rule_names_its_line() {
    for (rule, expected) in [
        ("use os tcp *:*", "allowed: tcp_server, tcp_client"),
        ("use kernel tcp_server *:*", "allowed: xlio, os"),
        ("use os tcp_server 10.0.0.1", "ADDRESS:PORTS"),
        ("use os tcp_server 10.0.0.0/33:*", "not an address"),
        ("use os tcp_server fd00::1:80", "[fd00::]/8"),
        ("use os tcp_server *:65536", "not a port"),
        ("use os tcp_server *:9-8", "not a port"),
        ("use os tcp_server *:80 443", "unexpected \"443\""),
        ("use os tcp_client *:*:*:*:*", "after two addresses"),
    ] {
        let json =
            format!("{{\"acceleration_control\": {{\"rules\": [{{\"actions\": [\n{rule:?}]}}]}}}}");
        for error in [
            load(&format!("\n{rule}")).unwrap_err(),
            load(&json).unwrap_err(),
        ] {
            assert!(
                error.contains(":2: acceleration_control.rules: ") && error.contains(expected),
                "{error}"
            );
        }
    }
    let unnamed = r#"{"acceleration_control.rules": [{"name": "", "actions": []}]}"#;
    assert!(load(unnamed).unwrap_err().contains("an empty name"));
    assert!(
        load("mtu = 1500")
            .unwrap_err()
            .contains(":1: \"mtu = 1500\" is not a statement")
    );
}
