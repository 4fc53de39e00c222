//! `/debug/digest`, and `stepwatch why` over several servers and records.

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{COMPLETIONS, wait_for};
use crate::process::{Server, assert_fails, output_of};
use crate::record::{column, json_of, recording, sample, short, why, why_in};

/// Every request misses this.
const SLO: &str = "--slo ttft<1us@99%";

/// Gives the request's object once it has ended.
fn complete(server: &Server, id: &str) -> Value {
    let reply = server.with_id(id).post(COMPLETIONS, short()).json();
    let path = format!("/debug/requests/{}", reply["id"].as_str().unwrap());
    wait_for("its end", || Some(server.get(&path).json()).filter(|request| request["outcome"] != "running"))
}

#[test]
fn after_a_kill_a_server_tells_of_it_and_of_earlier_requests_from_its_record() {
    let record = TempDir::new().unwrap();
    let start = || Server::listening(&mut recording(record.path(), &format!("{SLO} --name a"))).ready();
    let server = start();
    let first = complete(&server, "retried");
    assert_eq!(server.get("/debug/digest").json()["missed"], 1);
    drop(server);

    let server = start();
    let second = complete(&server, "retried");
    let digest = server.get("/debug/digest?last=3600&engine=a").json();
    assert_eq!(digest["engines"], json!([{"name": "a", "requests": 2, "missed": 2}]));
    assert_eq!((&digest["sources"][0]["kind"], &digest["timeline"][0]["seconds"]), (&json!("record"), &json!(30)));
    let incidents = digest["incidents"].as_array().unwrap();
    assert!(incidents.iter().any(|incident| column(&incident["events"], "kind").contains(&"killed")), "{digest}");
    assert_eq!(server.get("/debug/digest?until=2020-01-01T01:00:00%2B01:00").json()["requests"], 0);

    assert_eq!(server.get("/debug/requests/retried").json()["namesakes"], json!([first["arrived"]]));
    let arrived = first["arrived"].as_str().unwrap();
    let earlier = server.get(&format!("/debug/requests/retried?arrived={arrived}")).json();
    assert_eq!((&earlier["response_id"], &earlier["namesakes"]), (&first["response_id"], &json!([second["arrived"]])));
    let url = server.url();
    assert!(output_of(&mut why(&["retried", "--url", &url])).contains(&format!("--until {arrived}")));
    assert_eq!(json_of(&mut why(&["retried", "--url", &url, "--until", arrived])), earlier);

    let both = json_of(&mut why_in(record.path(), &["--url", &url]));
    assert_eq!((&both["requests"], column(&both["sources"], "name")), (&json!(2), vec![url.as_str()]));

    for query in ["since=yesterday", "last=-1", "last=1&since=2020-01-01T00:00:00Z", "last=1&last=2"] {
        server.get(&format!("/debug/digest?{query}")).error(400);
    }
    server.get("/debug/digest?engine=b").error(404);
    server.get("/debug/requests/retried?engine=b").error(404);
}

#[test]
fn each_server_counts_once_and_those_that_do_not_answer_are_named() {
    let servers = ["a", "b"].map(|name| Server::start("qwen3", &format!("{SLO} --name {name}")));
    let requests = [&servers[0], &servers[1]].map(|server| complete(server, "retried"));
    let [a, b] = [servers[0].url(), servers[1].url()];
    let never_answers = TcpListener::bind("127.0.0.1:0").unwrap();
    let hung = format!("http://{}", never_answers.local_addr().unwrap());
    let [no_server, none_either] = ["x", "y"].map(|path| format!("{a}/{path}"));

    let urls = [&a, &hung, &b, &a.replace("127.0.0.1", "localhost"), &no_server, &format!("{b}/v1")];
    let digest = json_of(&mut why(&urls.map(|url| ["--url", url]).concat()));
    assert_eq!((&digest["requests"], column(&digest["engines"], "name")), (&json!(2), vec!["a", "b"]));
    assert_eq!(column(&digest["sources"], "kind"), ["memory", "memory"]);
    assert_eq!(column(&digest["unanswered"], "url"), [&hung, &no_server]);
    assert!(column(&digest["unanswered"], "reason")[0].contains("after the others"), "{digest}");

    let some = format!("{b},{no_server},{a}");
    let found = json_of(&mut why(&["retried", "--url", &some]));
    assert_eq!((&found["engine"], &found["namesakes"]), (&json!("b"), &json!([requests[0]["arrived"]])));
    let report = output_of(&mut why(&["--url", &some]));
    for words in ["1 did not answer", &no_server, "Incidents", "Misses by engine", "reaches back to"] {
        assert!(report.contains(words), "{report}");
    }
    assert_fails(&mut why(&["nobody", "--url", &some]), &["no request", "no answer", &no_server]);
    assert_fails(&mut why(&["--url", &no_server, "--url", &none_either]), &["none of the 2", "an older one"]);
    assert_fails(&mut why(&["--prometheus", &a]), &["address of Prometheus itself"]);
}

#[test]
fn a_folder_of_records_is_a_fleet_whose_subfolders_name_the_engines_of_version_0_1_0() {
    let fleet = TempDir::new().unwrap();
    let original = fs::read_dir(sample()).unwrap().next().unwrap().unwrap().path();
    let file_of = |pod: &str| fleet.path().join(pod).join("a.jsonl");
    for pod in ["pod-a", "pod-b", "newer", "empty"] {
        fs::create_dir(fleet.path().join(pod)).unwrap();
    }
    fs::copy(&original, file_of("pod-a")).unwrap();
    fs::copy(&original, file_of("pod-b")).unwrap();
    fs::write(file_of("newer"), r#"{"type":"header","format":2}"#).unwrap();

    let mut command = why_in(&file_of("pod-a"), &[]);
    let digest = json_of(command.arg("--record").arg(fleet.path()).arg("--record").arg(fleet.path().join("pod-b/.")));
    assert_eq!((&digest["requests"], column(&digest["engines"], "name")), (&json!(10), vec!["pod-a", "pod-b"]));
    assert_eq!(digest["incidents"].as_array().unwrap().len(), 1);
    assert_eq!(digest["incidents"][0]["engines"], json!(["pod-a", "pod-b"]));
    assert!(digest["sources"][0]["notes"][0].as_str().unwrap().contains("name no engine"), "{digest}");
    assert!(column(&digest["unanswered"], "reason")[0].contains("format 2"), "{digest}");
    assert_eq!(json_of(&mut why_in(fleet.path(), &["queued"]))["engine"], "pod-b");
}
