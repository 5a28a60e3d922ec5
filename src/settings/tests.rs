use std::os::unix::ffi::OsStringExt;
use std::time::Instant;

use super::*;

fn environment(pairs: &[(&str, &str)]) -> Environment {
    ours(pairs.iter().map(|&(name, value)| (name.into(), value.into())))
}

fn valid(pairs: &[(&str, &str)]) -> Settings {
    let (settings, outcome) = Settings::read(&environment(pairs));
    outcome.unwrap();
    settings
}

#[test]
fn every_variable_reaches_its_field_whatever_its_case_and_spaces() {
    let settings = valid(&[
        ("PHOTON_TRANSPORT", " TCP , Self,shm,tcp,"),
        ("PHOTON_TCP_INTERFACE", "ib0 , 10.1.0.0/16"),
        ("PHOTON_TCP_PORTS", "7000 - 7100, 8000"),
        ("PHOTON_VERBS_DEVICE", " ^mlx5_0, mlx5_1:2"),
        ("PHOTON_VERBS_TRAFFIC_CLASS", "106"),
        ("PHOTON_RAILS", "4"),
        ("PHOTON_VERBS_SERVICE_LEVEL", "3"),
        ("PHOTON_VERBS_PARTITION", "0x8012"),
        ("PHOTON_VERBS_ON_DEMAND", "Off"),
        ("PHOTON_VERBS_RELAXED_ORDERING", "1"),
        ("PHOTON_VERBS_GID_INDEX", "3 "),
        ("PHOTON_FABRIC_PROVIDER", "tcp;ofi_rxm"),
        ("PHOTON_FABRIC_LIBRARY", "/opt/My Fabric/libfabric.so"),
        ("PHOTON_TIMEOUT", " 1.5 "),
        ("PHOTON_MAX_UNRECEIVED", "1.5 gb"),
        ("PHOTON_LOG", "Debug"),
        ("PHOTON_ROOT", "[::1] : 7000"),
        ("PHOTON_SECRET", "Open Sesame\n"),
        ("PHOTON_RANK", "2"),
        ("PHOTON_SIZE", "4"),
    ]);
    let expected = Settings {
        transports: Some(vec![TransportKind::Tcp, TransportKind::Shm]),
        tcp_interfaces: interfaces::Filter(vec![
            interfaces::Selector::Name("ib0".into()),
            interfaces::Selector::Subnet("10.1.0.0/16".parse().unwrap()),
        ]),
        tcp_ports: Ports(vec![7000..=7100, 8000..=8000]),
        rails: 4,
        verbs: VerbsSettings {
            devices: Some(DeviceList {
                names: vec!["mlx5_0".into(), "mlx5_1:2".into()],
                excludes: true,
            }),
            gid_index: Some(3),
            traffic_class: Some(106),
            service_level: Some(3),
            partition: Some(0x12),
            on_demand: Some(false),
            relaxed_ordering: true,
        },
        fabric_provider: Some("tcp;ofi_rxm".into()),
        fabric_library: Some("/opt/My Fabric/libfabric.so".into()),
        timeout: Duration::from_millis(1500),
        max_unreceived: 3 << 29,
        log: log::Level::Debug,
        root: Some(HostAndPort { host: "[::1]".into(), port: 7000 }),
        secret: Some(Hidden("Open Sesame".into())),
        rank: Some(2),
        size: Some(4),
    };
    assert_eq!(settings, expected);
}

#[test]
fn an_empty_value_and_the_stated_default_change_nothing() {
    for variable in VARIABLES {
        assert_eq!(valid(&[(variable.name, " ")]), Settings::default());
        if !variable.default.starts_with('(') {
            let stated = valid(&[(variable.name, variable.default)]);
            assert_eq!(stated, Settings::default());
        }
    }
}

#[test]
fn the_usual_ways_to_type_a_value_mean_the_same() {
    let cases: &[(&str, &[&str])] = &[
        ("PHOTON_TCP_PORTS", &["7000-7100", "7000:7100", "7000..7100", "7000\t7100"]),
        ("PHOTON_TCP_PORTS", &["7000-7100/tcp", "\"7000-7100\"", "7000 - 7100,"]),
        ("PHOTON_VERBS_DEVICE", &["a:1,b", "a:1+b", "=a:1, b,"]),
        ("PHOTON_VERBS_TRAFFIC_CLASS", &["106", "0x6a", "0X6A"]),
        ("PHOTON_VERBS_PARTITION", &["0x8012", "0x12", "18"]),
        ("PHOTON_TIMEOUT", &["90", "90s", "1.5 min", "90000MS", "'90'", "9e1"]),
        ("PHOTON_ROOT", &["node1:7000", "tcp://node1:7000", " \"node1:7000\"\r"]),
        ("PHOTON_TCP_INTERFACE", &["fd00::7", "[fd00::7]", "fd00::7/128"]),
    ];
    for &(name, values) in cases {
        let first = valid(&[(name, values[0])]);
        assert_ne!(first, Settings::default());
        values.iter().for_each(|value| assert_eq!(valid(&[(name, value)]), first, "{value}"));
    }
    for root in ["[fe80::1%eth0]:7000", "fe80::1%eth0:7000", "[::ffff:10.0.0.1]:7000"] {
        assert_eq!(valid(&[("PHOTON_ROOT", root)]).root.unwrap().to_string(), root);
    }
    assert_eq!(valid(&[("PHOTON_SECRET", "'a'")]).secret, Some(Hidden("'a'".into())));
}

#[test]
fn self_alone_allows_no_transport() {
    let settings = valid(&[("PHOTON_TRANSPORT", "self")]);
    assert_eq!(settings.transports, Some(vec![]));
}

#[test]
fn a_bad_value_is_named_and_leaves_the_default() {
    let cases: &[(&str, &[&str])] = &[
        ("PHOTON_TRANSPORT", &["shm,pigeon", ","]),
        ("PHOTON_TCP_INTERFACE", &["10.0.0.0/33", "eth0 eth1", ","]),
        ("PHOTON_TCP_PORTS", &["0", "7100-7000", "7000-", "-7000", "1-65536", "1-2-3", "any", ","]),
        ("PHOTON_VERBS_GID_INDEX", &["256", "-1"]),
        ("PHOTON_VERBS_DEVICE", &["^", ",", "a b", "a:b", ":1", "a,^b"]),
        ("PHOTON_VERBS_TRAFFIC_CLASS", &["256", "-1", "0x"]),
        ("PHOTON_RAILS", &["0", "9"]),
        ("PHOTON_VERBS_SERVICE_LEVEL", &["16"]),
        ("PHOTON_VERBS_ON_DEMAND", &["2", "maybe"]),
        ("PHOTON_VERBS_PARTITION", &["0", "0x8000", "0x10001", "ffff"]),
        ("PHOTON_TIMEOUT", &["0", "-1", "nan", "soon", "0s", "5 days", "s"]),
        ("PHOTON_LOG", &["loud"]),
        ("PHOTON_ROOT", &["node", ":1", "a:0", "a:65536", "::1:7000"]),
        ("PHOTON_RANK", &["-1", "2147483647"]),
        ("PHOTON_SIZE", &["0", "2147483648", "1.5"]),
    ];
    for &(name, values) in cases {
        for value in values {
            let (settings, outcome) = Settings::read(&environment(&[(name, value)]));
            let error = outcome.expect_err(value).0;
            assert!(error.contains(&format!("{name}={value:?}")), "{error}");
            assert_eq!(settings, Settings::default());
        }
    }
}

#[test]
fn bad_values_are_all_reported_and_spoil_no_good_one() {
    let (settings, outcome) = Settings::read(&environment(&[
        ("PHOTON_TRANSPORT", "pigeon"),
        ("PHOTON_LOG", "loud"),
        ("PHOTON_SIZE", "4"),
    ]));
    let error = outcome.unwrap_err().0;
    assert!(error.contains("pigeon") && error.contains("loud"));
    assert_eq!(settings.size, Some(4));
}

#[test]
fn the_secret_is_never_shown() {
    let not_text = OsString::from_vec(b"sesame\xff".to_vec());
    let (_, outcome) = Settings::read(&[("PHOTON_SECRET".into(), not_text)].into());
    let error = outcome.unwrap_err().0;
    assert!(error.contains("PHOTON_SECRET") && !error.contains("sesame"));
    assert!(!format!("{:?}", valid(&[("PHOTON_SECRET", "sesame")])).contains("sesame"));
}

#[test]
fn an_absurd_timeout_can_be_added_to_the_clock() {
    for value in ["18446744073709551615", "1e300", "inf"] {
        let timeout = valid(&[("PHOTON_TIMEOUT", value)]).timeout;
        assert_eq!(timeout, parse::LONGEST_TIME);
        assert!(Instant::now().checked_add(timeout * 10).is_some());
    }
}

#[test]
fn an_unknown_name_gets_the_nearest_known_one() {
    for (typed, meant) in [
        ("PHOTON_TRANSPORTS", "PHOTON_TRANSPORT"),
        ("PHOTON_timeout", "PHOTON_TIMEOUT"),
        ("PHOTON_LOG_LEVEL", "PHOTON_LOG"),
        ("PHOTON_DEVICE", "PHOTON_VERBS_DEVICE"),
        ("PHOTON_RNAK", "PHOTON_RANK"),
    ] {
        let all = environment(&[(typed, "1"), ("PHOTON_SIZE", "1"), ("PHOTONS", "1")]);
        let warnings: Vec<_> = unknown_names(&all).collect();
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].starts_with(typed) && warnings[0].ends_with(meant));
    }
}

#[test]
fn the_manual_has_the_same_table() {
    let manual = include_str!("../../docs/settings.md").lines();
    let documented: Vec<_> = manual.filter(|row| row.starts_with("| `PHOTON_")).collect();
    let row = |it: &Variable| format!("| `{}` | {} | {} |", it.name, it.default, it.help);
    let defined: Vec<_> = VARIABLES.iter().map(row).collect();
    assert!(
        documented == defined,
        "docs/settings.md should have these rows:\n{}",
        defined.join("\n")
    );
}
