//! Finding a fleet's members among Prometheus's targets.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::remote::Remote;

/// Every stepwatch server exports this, even a watcher that has no engine yet.
const SERVING: &str = "group by (job, instance) (stepwatch_build_info)";
/// A target that is down has no series now. The shipped alerts look as far back for one.
const SERVED_LATELY: &str = "group by (job, instance) (last_over_time(stepwatch_build_info[6h]))";

#[derive(Deserialize)]
struct Reply<Data> {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Targets {
    active_targets: Vec<Target>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Target {
    labels: Labels,
    scrape_url: String,
    health: String,
}

#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
struct Labels {
    job: String,
    instance: String,
}

#[derive(Deserialize)]
struct Vector {
    result: Vec<Sample>,
}

#[derive(Deserialize)]
struct Sample {
    metric: Labels,
}

/// The base URLs of the active targets that are stepwatch servers. They will be sent the API key, so a target that is up
/// counts only if it is one now: its address may have passed to another program.
pub fn members(url: &str) -> Result<BTreeSet<String>> {
    let prometheus = Remote::new(url, None);
    let targets: Targets = get(&prometheus, "targets?state=active")?;
    let serving = query(&prometheus, SERVING)?;
    let served_lately = query(&prometheus, SERVED_LATELY)?;
    let is_member =
        |target: &&Target| if target.health == "up" { &serving } else { &served_lately }.contains(&target.labels);
    let members: BTreeSet<String> = targets.active_targets.iter().filter(is_member).map(base_url).collect();
    ensure!(
        !members.is_empty(),
        "none of the {} active targets of {} has the metric stepwatch_build_info",
        targets.active_targets.len(),
        prometheus.url()
    );
    Ok(members)
}

fn base_url(target: &Target) -> String {
    let url = target.scrape_url.split('?').next().unwrap_or_default();
    url.strip_suffix("/metrics").unwrap_or(url).to_owned()
}

fn query(prometheus: &Remote, expression: &str) -> Result<BTreeSet<Labels>> {
    let vector: Vector =
        get(prometheus, &format!("query?query={}", utf8_percent_encode(expression, NON_ALPHANUMERIC)))?;
    Ok(vector.result.into_iter().map(|sample| sample.metric).collect())
}

fn get<Data: DeserializeOwned>(prometheus: &Remote, path: &str) -> Result<Data> {
    let url = prometheus.url();
    let (status, body) =
        prometheus.get(&format!("/api/v1/{path}")).with_context(|| format!("cannot ask Prometheus at {url}"))?;
    ensure!(status.is_success(), "{url}/api/v1 answers {status}; --prometheus takes the address of Prometheus itself");
    let reply: Reply<Data> =
        serde_json::from_slice(&body).with_context(|| format!("{url} does not answer as Prometheus does"))?;
    Ok(reply.data)
}
