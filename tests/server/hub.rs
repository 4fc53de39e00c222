//! Downloads, from a mock Hub.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::net::TcpSocket;

use crate::client::{COMPLETIONS, wait_for};
use crate::mock_hub::{COMMIT, Fault, Hub, LAST_SHARD, PULL_REQUEST};
use crate::process::{Server, assert_fails, fixture, output_of, stepwatch};

const PROMPT: &str = "--max-tokens 8 Hi";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

fn generate(hub: &Hub) -> Command {
    hub.stepwatch("generate", "acme/tiny", PROMPT)
}

fn answer(command: &mut Command) -> String {
    output_of(command).split(" tokens in, ").next().unwrap().to_owned()
}

#[track_caller]
fn assert_answers_as_the_folder_does(command: &mut Command) {
    static EXPECTED: LazyLock<String> =
        LazyLock::new(|| answer(&mut stepwatch("generate", fixture("qwen3_5"), PROMPT)));
    assert_eq!(answer(command), *EXPECTED);
}

/// A port that is ours but does not listen, and its URL.
fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Fills the cache as another program does that knows nothing of absent files.
fn cache_all_but(hub: &Hub, left_out: &str) {
    let names = fs::read_dir(hub.files.path()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| name != left_out) {
        write(&hub.snapshot(&name), hub.bytes(&name));
    }
    write(&hub.cached("refs/main"), COMMIT);
}

#[test]
fn a_model_goes_to_the_standard_cache_and_then_starts_with_no_request() {
    for is_mirror in [false, true] {
        let hub = Hub::start();
        hub.script().is_mirror = is_mirror;
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
        assert!(hub.cached(&format!(".no_exist/{COMMIT}/special_tokens_map.json")).exists());
        for name in [LAST_SHARD, TEMPLATE] {
            assert_eq!(fs::read(hub.snapshot(name)).unwrap(), hub.bytes(name));
            let blob = fs::read_link(hub.snapshot(name)).unwrap();
            assert!(is_mirror || blob == Path::new("../../blobs").join(hub.etag(name)), "{blob:?}");
        }

        hub.take_requests();
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert_eq!(hub.take_requests().len(), 0);
    }
}

#[test]
fn a_tag_downloads_only_its_own_gguf_files_and_then_starts_with_no_request() {
    let hub = Hub::start();
    let parts = ["llama-BF16-00001-of-00002.gguf", "llama-BF16-00002-of-00002.gguf"];
    for name in parts.into_iter().chain(["qwen3_5_text-Q8_0.gguf"]) {
        fs::copy(fixture("quantized").join(name), hub.files.path().join(name)).unwrap();
    }
    assert_fails(&mut hub.stepwatch("generate", "acme/tiny:Q4_K_M", PROMPT), &["Q4_K_M", "it has BF16, Q8_0"]);

    let expected = answer(&mut stepwatch("generate", fixture("quantized").join(parts[0]), PROMPT));
    assert_eq!(answer(&mut hub.stepwatch("generate", "acme/tiny:bf16", PROMPT)), expected);
    let downloads = hub.take_requests().into_iter().filter(|seen| seen.is_download);
    assert_eq!(Vec::from_iter(downloads.map(|seen| seen.name)), parts);

    assert_eq!(answer(&mut hub.stepwatch("generate", "acme/tiny:BF16", PROMPT)), expected);
    assert_eq!(hub.take_requests().len(), 0);
}

#[test]
fn a_repository_of_gguf_files_with_no_tag_lists_its_tags() {
    let hub = Hub::start();
    let name = "qwen3_5_text-Q8_0.gguf";
    fs::copy(fixture("quantized").join(name), hub.files.path().join(name)).unwrap();
    // Some publishers put a config beside their GGUF files, and some do not.
    for missing in [LAST_SHARD, "config.json"] {
        fs::remove_file(hub.files.path().join(missing)).unwrap();
        let cache = tempfile::tempdir().unwrap();
        assert_fails(generate(&hub).env("HF_HUB_CACHE", cache.path()), &[missing, "colon", "one of Q8_0"]);
    }
}

#[test]
fn misspelt_gated_and_unknown_models_are_told_apart() {
    let hub = Hub::start();
    assert_fails(&mut hub.stepwatch("serve", "acme/tiyn", ""), &["acme/tiyn", "spelling"]);
    assert_fails(&mut hub.stepwatch("serve", "acme/gated", ""), &["acme/gated", "is gated", "HF_TOKEN"]);
    assert_fails(&mut hub.stepwatch("serve", "acme/tiny", "--revision v9"), &["\"v9\"", "no such revision"]);
    assert_fails(generate(&hub).env("HF_HUB_OFFLINE", "1"), &["acme/tiny", "HF_HUB_OFFLINE"]);
    assert_fails(generate(&hub).env("TRANSFORMERS_OFFLINE", "True"), &["acme/tiny", "HF_HUB_OFFLINE"]);

    hub.script().refusals = [(401, "x-error-message", "Invalid credentials in Authorization header")].into();
    assert_fails(generate(&hub).env("HF_TOKEN", "expired"), &["refused the token"]);
    hub.script().refusals = [(403, "x-error-message", "Access to this resource is disabled.")].into();
    assert_fails(&mut generate(&hub), &["403", "is disabled"]);
    hub.script().refusals = [(200, "content-type", "text/html")].into();
    assert_fails(&mut generate(&hub), &["not a Hub's", "HF_ENDPOINT"]);
    hub.script().refusals = [(200, "etag", "../../outside")].into();
    assert_fails(&mut generate(&hub), &["ETag", "malformed"]);
    fs::remove_file(hub.files.path().join(LAST_SHARD)).unwrap();
    assert_fails(&mut generate(&hub), &[LAST_SHARD, "no such file"]);
}

#[test]
fn a_hub_that_stays_out_of_reach_is_given_up_on() {
    let (_socket, url) = closed_port();
    assert_fails(generate(&Hub::start()).env("HF_ENDPOINT", url), &["acme/tiny", "cannot be reached"]);
}

#[test]
fn bad_settings_are_named_before_any_request() {
    let hub = Hub::start();
    for (name, value) in [("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"), ("HF_TOKEN", "a\nb")] {
        assert_fails(generate(&hub).env(name, value), &[name]);
    }
    assert_fails(generate(&hub).env("STEPWATCH_REVISION", "../../x"), &["../../x", "not a branch"]);
    assert_fails(&mut stepwatch("serve", fixture("qwen3_5"), "--revision main"), &["on disk", "--revision"]);
    assert_eq!(hub.take_requests().len(), 0);
}

#[test]
fn weights_that_cannot_run_or_are_not_wanted_are_not_downloaded() {
    let hub = Hub::start();
    assert_fails(&mut hub.stepwatch("generate", "acme/tiny", "--tp 3 Hi"), &["3 ranks"]);
    output_of(&mut hub.stepwatch("generate", "acme/tiny", "--random-weights --max-tokens 1 Hi"));
    assert!(hub.take_requests().iter().all(|seen| !seen.name.ends_with(".safetensors")));
    assert_fails(generate(&hub).env("HF_HUB_OFFLINE", "1"), &[".safetensors", "HF_HUB_OFFLINE"]);
}

#[test]
fn a_revision_is_a_branch_or_a_commit_and_a_cached_one_stays_where_it_is() {
    let hub = Hub::start();
    assert_answers_as_the_folder_does(generate(&hub).args(["--revision", "refs/pr/1"]));
    assert_eq!(fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), PULL_REQUEST);
    assert!(!hub.snapshot("config.json").exists());

    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(LAST_SHARD), [0], "commits share their blobs");

    hub.take_requests();
    hub.script().main = PULL_REQUEST;
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_answers_as_the_folder_does(generate(&hub).env("STEPWATCH_REVISION", PULL_REQUEST));
    assert_eq!(hub.take_requests().len(), 0);
}

#[test]
fn the_token_goes_to_the_hub_and_never_to_the_storage() {
    let assert_sends = |variables: &[(&str, &str)], expected: Option<&str>| {
        let hub = Hub::start();
        write(&hub.home.path().join("token"), "stored\n");
        output_of(hub.stepwatch("generate", "acme/renamed", PROMPT).envs(variables.iter().copied()));
        let requests = hub.take_requests();
        assert!(requests.iter().any(|seen| seen.is_at_storage));
        for seen in requests {
            assert_eq!(seen.authorization.as_deref(), expected.filter(|_| !seen.is_at_storage), "{seen:?}");
        }
    };
    assert_sends(&[("HF_TOKEN", " given\n")], Some("Bearer given"));
    assert_sends(&[("HF_TOKEN", "")], Some("Bearer stored"));
    assert_sends(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None);
}

#[test]
fn the_cache_is_where_the_variables_say() {
    let hub = Hub::start();
    cache_all_but(&hub, "");
    let home = hub.home.path();
    let moves = [
        ("HF_HUB_CACHE", "~/a", "a"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/b", "b"),
        ("XDG_CACHE_HOME", "$HOME/c", "c/huggingface/hub"),
        ("HF_HUB_CACHE", "", ".cache/huggingface/hub"),
    ];
    let mut cache = home.join("hub");
    for (name, value, folder) in moves {
        let moved = home.join(folder);
        fs::create_dir_all(moved.parent().unwrap()).unwrap();
        fs::rename(&cache, &moved).unwrap();
        cache = moved;
        output_of(generate(&hub).env_remove("HF_HOME").env("HOME", home).env("HF_HUB_OFFLINE", "1").env(name, value));
    }
    write(&home.join("file"), "");
    assert_fails(generate(&hub).env("HF_HOME", home.join("file")), &["cannot use the cache", "file/hub"]);
}

#[test]
fn a_proxy_is_used_for_its_scheme_and_not_for_excepted_addresses() {
    let hub = Hub::start();
    let (_socket, dead_proxy) = closed_port();
    let without_weights = || hub.stepwatch("generate", "acme/tiny", "--random-weights --max-tokens 1 Hi");

    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = format!("http://{}", proxy.local_addr().unwrap());
    let address = hub.address;
    thread::spawn(move || {
        for mut client in proxy.incoming().map(Result::unwrap) {
            BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let server = TcpStream::connect(address).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let mut from = from.try_clone().unwrap();
                let mut to = to.try_clone().unwrap();
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    // Only the proxy leads from this endpoint to the Hub.
    let variables = [("HF_ENDPOINT", &dead_proxy), ("http_proxy", &proxy_url), ("HTTPS_PROXY", &dead_proxy)];
    output_of(without_weights().envs(variables));

    output_of(generate(&hub).env("ALL_PROXY", &dead_proxy).env("NO_PROXY", "localhost, 127.0.0.0/8"));
    assert_eq!(hub.starts(LAST_SHARD), [0]);
}

#[test]
fn limits_and_outages_are_waited_out_for_as_long_as_the_hub_asks() {
    for (header, value) in [("retry-after", "3"), ("ratelimit", "\"resolvers\";r=0;t=3")] {
        let hub = Hub::start();
        hub.script().refusals = [(429, header, value)].into();
        hub.script().faults = [Fault::Refuses(503)].into();
        let started = Instant::now();
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert!(started.elapsed() >= Duration::from_secs(3));
    }
    let hub = Hub::start();
    for wait in ["86400", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        hub.script().refusals = [(429, "retry-after", wait)].into();
        assert_fails(&mut generate(&hub), &["429", "asks for a wait"]);
    }
}

#[test]
fn a_download_that_advances_outlasts_any_number_of_breaks() {
    let hub = Hub::start();
    hub.script().faults = [Fault::Breaks(1000); 9].into();
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(LAST_SHARD), (0..10).map(|count| count * 1000).collect::<Vec<_>>());
}

#[test]
fn a_download_that_gets_nowhere_ends_and_the_next_run_resumes_it() {
    let hub = Hub::start();
    hub.script().faults = [Fault::Breaks(1000)].into_iter().chain([Fault::Breaks(0); 6]).collect();
    assert_fails(&mut generate(&hub), &[LAST_SHARD, "broke off"]);
    assert!(!hub.snapshot(LAST_SHARD).exists());

    hub.take_requests();
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(LAST_SHARD), [1000]);
    assert_eq!(hub.partial_lengths(LAST_SHARD), [0; 0]);
}

#[test]
fn a_stalled_download_is_resumed() {
    let hub = Hub::start();
    hub.script().faults = [Fault::Stalls(1000)].into();
    assert_answers_as_the_folder_does(generate(&hub).env("HF_HUB_DOWNLOAD_TIMEOUT", "2"));
    assert_eq!(hub.starts(LAST_SHARD).last(), Some(&1000));
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    for name in [LAST_SHARD, TEMPLATE] {
        let hub = Hub::start();
        hub.script().troubled_file = name;
        hub.script().faults = [Fault::FlipsABit; 2].into();
        assert_fails(&mut generate(&hub), &[name, "checksum"]);
        hub.script().faults = [Fault::Refuses(403)].into();
        assert_fails(&mut generate(&hub), &[name, "403"]);
        assert!(!hub.snapshot(name).exists());

        hub.script().faults = [Fault::SendsAnErrorPage].into();
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert_eq!(fs::read(hub.snapshot(name)).unwrap(), hub.bytes(name));
    }
}

#[test]
fn whatever_an_earlier_download_left_the_file_ends_whole() {
    let assert_starts = |name: &str, left: &dyn Fn(Vec<u8>) -> Vec<u8>, fault: Option<Fault>, expected: &[usize]| {
        let hub = Hub::start();
        write(&hub.partial(name), left(hub.bytes(name)));
        hub.script().faults.extend(fault);
        output_of(&mut generate(&hub));
        assert_eq!(fs::read(hub.snapshot(name)).unwrap(), hub.bytes(name));
        assert_eq!(hub.starts(name), expected);
    };
    assert_starts(LAST_SHARD, &|whole| whole, None, &[]);
    assert_starts(LAST_SHARD, &|whole| whole.repeat(2), None, &[0]);
    assert_starts(LAST_SHARD, &|_| vec![7; 500], None, &[500, 0]);
    assert_starts(LAST_SHARD, &|whole| whole[..500].to_vec(), Some(Fault::IgnoresRange), &[500]);
    // The Hub does not announce a small file's size.
    assert_starts(TEMPLATE, &|_| vec![7; 1 << 20], None, &[1 << 20, 0]);
}

#[test]
fn a_replica_waits_for_the_one_that_downloads_and_takes_over_when_it_stops() {
    let hub = Hub::start();
    hub.script().faults = [Fault::Stalls(1000)].into();
    let mut first = Server::listening(&mut hub.stepwatch("serve", "acme/tiny", ""));
    wait_for("the first bytes", || (hub.partial_lengths(LAST_SHARD) == [1000]).then_some(()));
    assert_eq!([first.get("/live").status, first.get("/metrics").status], [200, 200]);
    assert!(first.wait_for_health(503).contains("loading"));
    first.post(COMPLETIONS, json!({"prompt": "a"})).error(503);

    let second = Server::listening(&mut hub.stepwatch("serve", "acme/tiny", ""));
    let is_waiting = |line: &str| line.contains("waiting for another process") && line.contains(LAST_SHARD);
    wait_for("the wait", || second.log().lines().any(is_waiting).then_some(()));
    assert_eq!(hub.starts(LAST_SHARD), [0]);

    first.terminate();
    assert_eq!(first.exit_code(), Some(0));
    second.ready();
    assert_eq!(hub.starts(LAST_SHARD), [0, 1000]);
}

#[test]
fn a_replica_uses_the_file_that_the_holder_of_the_lock_brought() {
    let hub = Hub::start();
    let etag = hub.etag(LAST_SHARD);
    let lock_path = hub.lock(LAST_SHARD);
    write(&lock_path, "");
    let lock = fs::File::open(&lock_path).unwrap();
    lock.lock().unwrap();
    let server = Server::listening(&mut hub.stepwatch("serve", "acme/tiny", ""));
    wait_for("the wait", || server.log().contains("waiting for another process").then_some(()));

    write(&hub.cached(&format!("blobs/{etag}")), hub.bytes(LAST_SHARD));
    lock.unlock().unwrap();
    server.ready();
    assert_eq!(hub.starts(LAST_SHARD), [0; 0]);
}

#[test]
fn what_another_program_left_out_comes_from_the_cached_commit() {
    let hub = Hub::start();
    cache_all_but(&hub, TEMPLATE);
    hub.script().main = PULL_REQUEST;
    assert_answers_as_the_folder_does(&mut generate(&hub));
    let downloads: Vec<_> =
        hub.take_requests().into_iter().filter(|seen| seen.is_download).map(|seen| seen.name).collect();
    assert_eq!(downloads, [TEMPLATE]);

    // A link whose blob was deleted is a missing file.
    fs::remove_file(fs::canonicalize(hub.snapshot(TEMPLATE)).unwrap()).unwrap();
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(TEMPLATE), [0]);
}

#[test]
fn a_cached_model_starts_whatever_ails_the_hub() {
    let hub = Hub::start();
    cache_all_but(&hub, "");
    let (_socket, url) = closed_port();
    assert_answers_as_the_folder_does(generate(&hub).env("HF_ENDPOINT", url));
    assert_answers_as_the_folder_does(generate(&hub).env("HF_HUB_OFFLINE", "1"));
    for refusal in [(429, "retry-after", "300"), (401, "x-error-code", "GatedRepo"), (404, "server", "mirror")] {
        hub.script().refusals = [refusal].into();
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert_eq!(hub.take_requests().len(), 1);
    }
    assert!(!hub.cached(".no_exist").exists());
}

#[test]
fn one_weight_file_wins_over_an_index_left_on_the_hub() {
    let hub = Hub::start();
    for file in fs::read_dir(fixture("qwen3")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), hub.files.path().join(file.file_name())).unwrap();
    }
    output_of(&mut generate(&hub));
    assert_eq!(hub.starts("model.safetensors"), [0]);
    assert_eq!(hub.starts(LAST_SHARD), [0; 0]);
}

#[test]
fn a_proxy_s_404_is_tried_again_and_not_remembered() {
    for (is_mirror, has_no_file_list, name) in
        [(false, false, TEMPLATE), (false, true, TEMPLATE), (true, false, TEMPLATE), (true, true, TOKENIZER_CONFIG)]
    {
        let hub = Hub::start();
        hub.script().is_mirror = is_mirror;
        hub.script().has_no_file_list = has_no_file_list;
        hub.script().hidden_file = (name, 1);
        assert_answers_as_the_folder_does(&mut generate(&hub));
        assert_eq!(fs::read(hub.snapshot(name)).unwrap(), hub.bytes(name));
        assert_eq!(hub.cached(".no_exist").exists(), !(is_mirror && has_no_file_list));
    }
}

#[test]
fn a_model_does_not_start_while_a_proxy_hides_one_of_its_files() {
    let hub = Hub::start();
    hub.script().hidden_file = (TOKENIZER_CONFIG, usize::MAX);
    assert_fails(&mut generate(&hub), &[TOKENIZER_CONFIG, "a proxy answered 404"]);
    cache_all_but(&hub, TOKENIZER_CONFIG);
    assert_fails(&mut generate(&hub), &[TOKENIZER_CONFIG, "a proxy answered 404"]);
}

#[test]
fn an_earlier_version_s_marks_of_absence_are_checked_once() {
    let hub = Hub::start();
    cache_all_but(&hub, TOKENIZER_CONFIG);
    let mark = |name: &str| hub.cached(&format!(".no_exist/{COMMIT}/{name}"));
    write(&mark(TOKENIZER_CONFIG), "");
    write(&mark("added_tokens.json"), "");
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(TOKENIZER_CONFIG), [0]);
    assert!(!mark(TOKENIZER_CONFIG).exists());

    hub.take_requests();
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.take_requests().len(), 0);
}

#[test]
fn files_from_a_mirror_are_checked_against_their_digests() {
    for (has_hub_etags, name) in [(true, TEMPLATE), (true, LAST_SHARD), (false, TEMPLATE)] {
        let hub = Hub::start();
        hub.script().is_mirror = true;
        hub.script().has_hub_etags = has_hub_etags;
        hub.script().troubled_file = name;
        hub.script().faults = [Fault::FlipsABit].into();
        output_of(&mut generate(&hub));
        assert_eq!(hub.starts(name), [0, 0]);
        assert_eq!(fs::read(hub.snapshot(name)).unwrap(), hub.bytes(name));
    }
}

#[test]
fn a_file_over_50_gb_is_refused_with_the_command_that_fetches_it() {
    let hub = Hub::start();
    hub.script().stated_size = Some(50_100_000_000);
    assert_fails(&mut generate(&hub), &["50.1 GB", &format!("hf download acme/tiny --revision {COMMIT}")]);
    assert_eq!(hub.starts(LAST_SHARD), [0; 0]);

    cache_all_but(&hub, "");
    fs::remove_file(hub.cached("refs/main")).unwrap();
    assert_answers_as_the_folder_does(&mut generate(&hub));
}

#[test]
fn a_download_that_no_lock_keeps_out_cannot_spoil_another_s_file() {
    let hub = Hub::start();
    hub.script().faults = [Fault::PausesAndGoesWrong(1000)].into();
    let first = Server::listening(&mut hub.stepwatch("serve", "acme/tiny", ""));
    wait_for("the first bytes", || (hub.partial_lengths(LAST_SHARD) == [1000]).then_some(()));
    // The second process then locks a file of its own, as if it ran on another machine.
    fs::remove_file(hub.lock(LAST_SHARD)).unwrap();
    assert_answers_as_the_folder_does(&mut generate(&hub));
    assert_eq!(hub.starts(LAST_SHARD), [0, 1000]);

    hub.script().resume.notify_one();
    first.ready();
    assert!(fs::read(hub.snapshot(LAST_SHARD)).unwrap() == hub.bytes(LAST_SHARD));
    assert_eq!(hub.partial_lengths(LAST_SHARD), [0; 0]);
}
