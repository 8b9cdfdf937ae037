use std::{fs, time::Duration};

use tempfile::TempDir;
use verbline_core::{Class, ClusterKey, Error, ErrorKind, Idle, Keyring};

use super::SETTINGS;
use crate::{Builder, Node};

const MANUAL: &str = include_str!("../../docs/settings.md");

fn key(digits: &str) -> ClusterKey {
    digits.repeat(32).parse().unwrap()
}

/// Holds `old.key` and `new.key`.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    key("a7").save(folder.path().join("old.key")).unwrap();
    key("b8").save(folder.path().join("new.key")).unwrap();
    folder
}

fn with_file(builder: Builder, text: &str) -> Result<Builder, Error> {
    let folder = folder();
    let path = folder.path().join("node.toml");
    fs::write(&path, text).unwrap();
    builder.file(path)
}

/// What the node would start with.
fn outcome(builder: Result<Builder, Error>) -> String {
    let Builder { settings, rdma, listen, trusted_network, keys, dial_key, .. } = builder.unwrap();
    let keys = Vec::from_iter(keys.iter().map(|(name, key)| (name, key.reveal())));
    format!("{:?}", (settings, rdma, listen, trusted_network, keys, dial_key))
}

#[track_caller]
fn assert_refused(builder: Result<Builder, Error>, text: &str) {
    let error = builder.unwrap_err();
    let message = error.to_string();
    assert!(error.kind() == ErrorKind::Config && message.contains(text), "{message}");
    assert!(!message.contains("a7a7"), "{message}");
}

#[test]
fn the_manual_lists_every_setting_and_its_example_is_valid() {
    let rows = MANUAL.lines().filter(|line| line.contains("| `VERBLINE_"));
    let listed =
        Vec::from_iter(rows.map(|row| row.split('`').skip(1).step_by(2).take(2).collect()));
    let defined = SETTINGS.iter().map(|it| format!("{}{}", it.name, it.variable()));
    assert_eq!(listed as Vec<String>, Vec::from_iter(defined));
    let example = MANUAL.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert!(with_file(Node::builder(), example).unwrap().keyring().is_ok());
}

#[test]
fn each_setting_is_the_same_by_method_file_and_variable() {
    let (it, folder, millis) = (Node::builder, folder(), Duration::from_millis);
    let [old, new] = ["old.key", "new.key"].map(|name| folder.path().join(name));
    let both = format!("{{ z = {old:?}, a = {new:?} }}");
    let classes = "{ orders = { priority = -2, tos = 0xb8 }, logs = {} }";
    let orders = Class::new("orders").priority(-2).tos(184);
    let cases = [
        ("['[::1]:7', 'shm://a']", "[::1]:7, shm://a", it().listen("[::1]:7").listen("shm://a")),
        ("'[::1]:7'", "['[::1]:7']", it().advertise("[::1]:7".parse().unwrap())),
        ("['127.0.0.2']", "127.0.0.2", it().source([127, 0, 0, 2].into())),
        ("false", "0", it().tcp_fallback(false)),
        ("'old.key'", old.to_str().unwrap(), it().key(key("a7"))),
        (
            "{ z = 'old.key', a = 'new.key' }",
            &both,
            it().named_key("z", key("a7")).named_key("a", key("b8")),
        ),
        ("'a'", "a", it().dial_key("a")),
        ("true", "TRUE", it().require_encryption(true)),
        ("true", "1", it().trusted_network(true)),
        (classes, classes, it().class(orders).class(Class::new("logs"))),
        ("3", "3", it().engines(3)),
        ("[2, 5]", "2,5", it().cores([2, 5])),
        ("'busy_poll'", "BUSY_POLL", it().idle(Idle::BusyPoll)),
        ("'2m'", "2M", it().call_timeout(millis(120_000))),
        ("'250ms'", " 250 ms\r", it().connect_timeout(millis(250))),
        ("'1.5s'", "1s 500ms", it().peer_timeout(millis(1500))),
        ("67_108_864", "64MiB", it().max_message_size(64 << 20)),
        ("7", "7", it().max_concurrent_calls(7)),
        ("8", "8", it().max_running_calls(8)),
        ("9", "9", it().max_half_open(9)),
    ];
    assert_eq!(cases.len(), SETTINGS.len());
    for (setting, (toml, variable, coded)) in SETTINGS.iter().zip(cases) {
        assert_eq!(Vec::from_iter(&coded.by_code), [&setting.slot]);
        let expected = outcome(Ok(coded));
        assert_ne!(outcome(Ok(it())), expected);
        assert_eq!(outcome(with_file(it(), &format!("{} = {toml}", setting.name))), expected);
        assert_eq!(outcome(it().variables([(setting.variable(), variable)])), expected);
    }
}

#[test]
fn a_file_survives_an_editor() {
    let expected = Node::builder().engines(2).idle(Idle::SpinThenSleep(Duration::from_micros(5)));
    let edited = "\u{feff}engines = 2 \r\n\r\n\t# Why.\r\n  idle = \"5US\"";
    assert_eq!(outcome(with_file(Node::builder(), edited)), outcome(Ok(expected)));
}

#[test]
fn a_mistake_in_a_file_is_placed_and_no_secret_is_quoted() {
    let secret = key("a7").reveal();
    for (text, expected) in [
        (
            "\r\n\ncall_timout = '1s'",
            ".toml:3: call_timout: no such setting; the nearest is call_timeout",
        ),
        ("LISTEN = []", "the nearest is listen"),
        ("[classes.a]\nprio = 1", ":2: classes.a.prio: no such setting; the nearest is priority"),
        ("[classes.a]\ntos = 256", ":2: classes.a.tos: expected a number from 0 to 255"),
        ("call_timeout = 5", "call_timeout: expected a time with its unit"),
        ("max_message_size = '1 mile'", "max_message_size: expected a size"),
        ("cores = [\n1,\n-1]", ":3: cores: expected a core's number"),
        ("engines = [1]", "engines: expected a single value"),
        ("engines = 1\ncores = [1]", ":2: cores: engines is given too"),
        ("\nidle = 5us", ":2: not TOML"),
        ("key_file = 'absent.key'", "key_file: cannot read key file"),
        (&format!("key_file = '{secret}'"), "key_file: this is a key itself"),
        (&format!("keys.a = '{}'", &secret[1..]), "keys.a: cannot read key file"),
        (&format!("{secret} = 1"), "no such setting"),
        (&secret, ":1: not TOML"),
    ] {
        assert_refused(with_file(Node::builder(), text), expected);
    }
    assert_refused(Node::builder().file("absent.toml"), "cannot read settings file absent.toml");
    assert!(!format!("{:?}", Node::builder().key(key("a7"))).contains("167"));
}

#[test]
fn a_mistaken_variable_is_named_and_those_of_other_tools_are_not() {
    for (name, text, expected) in [
        ("VERBLINE_PEER_TIMOUT", "1s", "the nearest is VERBLINE_PEER_TIMEOUT"),
        ("verbline_engines", "2", "the nearest is VERBLINE_ENGINES"),
        ("VERBLINE_KEY", &key("a7").reveal(), "VERBLINE_KEY: no such setting"),
        ("VERBLINE_TCP_FALLBACK", "maybe", "VERBLINE_TCP_FALLBACK: expected true or false"),
        ("VERBLINE_CLASSES", "{ a = ", "VERBLINE_CLASSES: not a TOML table"),
    ] {
        assert_refused(Node::builder().variables([(name, text)]), expected);
        assert_refused(Node::builder().inherit([(name, text)]), expected);
    }
    let others = ["LAB", "PEERS", "SEEDS", "TEST_LISTEN", "IB_TEST", "DB_PORT", "SERVICE_HOST"];
    let others = others.map(|name| (format!("VERBLINE_{name}"), "x"));
    let variables = others.into_iter().chain([("VERBLINE_ENGINES".into(), "")]);
    assert_eq!(outcome(Node::builder().variables(variables)), outcome(Ok(Node::builder())));
}

#[test]
fn the_last_source_wins_with_whole_lists_but_classes_merge() {
    let [orders, logs] = ["orders", "logs"].map(Class::new);
    let coded = Node::builder().listen("a:1").engines(2).class(logs.clone()).class(orders.clone());
    let text = "listen = 'b:1'\ncores = 1\nmax_half_open = 1\nkey_file = 'old.key'\n\
                classes.orders.priority = 1";
    let layered = with_file(coded, text)
        .and_then(|it| it.variables([("VERBLINE_MAX_HALF_OPEN", "2")]))
        .map(|it| it.named_key("mine", key("b8")));
    let expected = Node::builder().listen("b:1").cores([1]).max_half_open(2);
    let expected = expected.named_key("mine", key("b8")).class(logs).class(orders.priority(1));
    assert_eq!(outcome(layered), outcome(Ok(expected)));
}

#[test]
fn nothing_outside_weakens_what_the_code_demands() {
    let strict = Node::builder().key(key("b8")).require_encryption(true);
    let strict = strict.tcp_fallback(false).trusted_network(false);
    let strict = with_file(strict, "require_encryption = true\nkey_file = 'new.key'").unwrap();
    for text in [
        "require_encryption = false",
        "tcp_fallback = true",
        "trusted_network = true",
        "key_file = 'old.key'",
        "keys = {}",
    ] {
        assert_refused(with_file(strict.clone(), text), "would undo what the program demands");
    }
}

#[test]
fn an_environment_that_was_not_asked_for_only_fills_gaps() {
    let variables = [
        ("VERBLINE_LISTEN", "127.0.0.1:0"),
        ("VERBLINE_TRUSTED_NETWORK", "true"),
        ("VERBLINE_KEY_FILE", "other.key"),
        ("VERBLINE_CORES", "1"),
        ("VERBLINE_MAX_HALF_OPEN", "2"),
    ];
    let coded = || Node::builder().key(key("a7")).engines(1);
    assert_eq!(outcome(coded().inherit(variables)), outcome(Ok(coded().max_half_open(2))));
    let deaf = coded().variables([("", ""); 0]).unwrap();
    assert_eq!(outcome(deaf.inherit(variables)), outcome(Ok(coded())));
}

#[test]
fn the_key_that_dials_comes_first() {
    let both = Node::builder().named_key("old", key("a7")).named_key("new", key("b8"));
    let expected = Keyring::default().with("new", key("b8")).with("old", key("a7"));
    assert_eq!(both.clone().dial_key("new").keyring().unwrap(), expected);
    let error = both.dial_key("newer").keyring().unwrap_err().to_string();
    assert!(error.contains("dial_key") && error.contains("\"old\""), "{error}");
}
