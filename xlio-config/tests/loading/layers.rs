//! Which source wins, and what the profiles set.

use std::collections::HashSet;

use xlio_config::settings::Profile;
use xlio_config::{Backend, Settings, keys, load_file};

use crate::{file, inline, variables};

const WMEM: &str = "network.protocols.tcp.wmem";

const CLEAN: &str = r#"{
  "acceleration_control": { "interfaces": ["eth0", "eth1:xdp"] },
  "network": { "protocols": { "tcp": {
    "wmem": 2097152,
    "quickack": true,
    "congestion_control": "lwip"
  } } }
}"#;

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
        "check_inline_calls",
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
