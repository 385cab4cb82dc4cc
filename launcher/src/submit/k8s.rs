//! `lockstep submit k8s`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_collective::Secret;
use minijinja::context;

use super::call::call;
use super::pods::{Pods, unexpanded};
use super::sweep::{self, Known};
use super::{Job, MEMORY_GIB_PER_GPU, render};
use crate::cli::K8s;
use crate::console::print;
use crate::exit::{bad_input, require};

const TEMPLATE: &str = include_str!("../../../k8s/job.yaml.j2");
const DEFAULT_IMAGE: &str = concat!("lockstep:", env!("CARGO_PKG_VERSION"));
/// Beyond the job's own grace period, in which it records that the save did not fit.
const EXTRA_GRACE_SECONDS: u64 = 10;
/// The longest that the Job controller holds back a pod's replacement: its `MaxJobPodFailureBackOff`.
const MAX_BACKOFF_SECONDS: u64 = 600;
/// For each call. kubectl's own `--request-timeout` would turn off the configuration that it finds inside a pod.
const KUBECTL_LIMIT: Duration = Duration::from_secs(120);
/// A Job's name, and then the conditions that it has reached.
const CONDITIONS: &str = r#"{.metadata.name} {.status.conditions[?(@.status=="True")].type}"#;

pub fn submit(arguments: &K8s) -> Result<()> {
    let dry_run = arguments.submit.dry_run;
    let mut jobs = Job::all(&arguments.submit, arguments.submit.size, as_typed)?;
    let pods = Pods::new(arguments)?;
    let paths: Vec<_> = jobs[0].urls().filter(|url| !url.contains("://")).collect();
    let is_mounted = |path| pods.volumes.iter().any(|volume| Path::new(path).starts_with(volume.path));
    if let Some(path) = paths.iter().find(|&&path| !is_mounted(path)) {
        let problem = format!("pods cannot see {path}; use a bucket, or a path inside a --volume CLAIM:/PATH");
        require!(dry_run, "{problem}");
        tracing::warn!("{problem}");
    }
    let sees_all = paths.is_empty() && !arguments.no_check;
    let sees_runs = jobs[0].request.run.contains("://") && !arguments.no_check;
    let has_image = arguments.submit.image.is_some();
    require!(dry_run || has_image, "give --image, an image built from k8s/Containerfile that the cluster can pull");
    warn_of_pitfalls(arguments, &jobs[0]);
    if !dry_run {
        sweep::leave_out_done(&mut jobs, sees_runs, || known_jobs(arguments))?;
        if sees_all {
            sweep::check_unlisted(&arguments.submit.train, &jobs, as_typed)?;
        }
    }

    let mut checked = Vec::new();
    for job in &jobs {
        if job.left_out.is_none() {
            checked.push((job, patched(&manifests(arguments, job, &pods)?, &job.name, arguments)?));
        }
        if sees_all {
            job.check(dry_run)?;
        }
    }
    if !sees_all {
        tracing::warn!("the dataset and the run are not checked from this machine");
    }
    if dry_run {
        return print(Vec::from_iter(checked.into_iter().map(|(_, manifests)| manifests)).join("\n---\n"));
    }

    if jobs[0].urls().any(|url| url.contains("://")) {
        check_credentials(arguments)?;
    }
    sweep::record(&jobs, sees_runs)?;
    for (job, manifests) in checked {
        create(arguments, &job.name, &manifests)?;
        let namespace = arguments.namespace.as_ref().map_or(String::new(), |name| format!(" -n {name}"));
        let leader = format!("job-name={},batch.kubernetes.io/job-completion-index=0", job.name);
        tracing::info!("created the Job; follow it with: kubectl logs{namespace} -f -l {leader}");
        job.announce(&job.name)?;
    }
    Ok(())
}

/// A path is the pods', and not this machine's.
fn as_typed(url: &str) -> Result<String> {
    Ok(url.into())
}

fn warn_of_pitfalls(arguments: &K8s, job: &Job) {
    let join_seconds = job.config.recovery.join_seconds;
    if job.nodes > 1 && join_seconds <= MAX_BACKOFF_SECONDS {
        tracing::warn!(
            "Kubernetes may hold back a pod's replacement for {MAX_BACKOFF_SECONDS} s, and the other pods give up after \
             {join_seconds} s; raise `recovery.join_seconds`"
        );
    }
    let fabric = &arguments.fabric;
    if job.nodes > 1 && job.uses_gpus() && fabric.resource.is_empty() && fabric.patch.is_empty() {
        tracing::warn!("the pods ask for no RDMA device, so NCCL is likely to use plain sockets; see --resource");
    }
}

fn manifests(arguments: &K8s, job: &Job, pods: &Pods) -> Result<String> {
    let K8s { submit, namespace, queue, credentials, service_account, lock_memory, .. } = arguments;
    let Job { name, nodes, gpus_per_node, .. } = job;
    let values = context! {
        name, nodes, gpus_per_node, namespace, queue, credentials, service_account, lock_memory, pods,
        is_elastic => job.is_elastic(),
        image => submit.image.as_deref().unwrap_or(DEFAULT_IMAGE),
        cpus => submit.cpus_per_node.map(usize::from).or((*gpus_per_node > 0).then_some(*gpus_per_node)),
        memory => arguments.memory.clone().or((*gpus_per_node > 0).then(|| format!("{}Gi", MEMORY_GIB_PER_GPU * gpus_per_node))),
        grace => job.config.recovery.grace_seconds + EXTRA_GRACE_SECONDS,
        config => job.request.config.flattened().lines().collect::<Vec<_>>(),
        flags => job.flags().iter().map(|flag| unexpanded(flag)).collect::<Vec<_>>(),
    };
    render(TEMPLATE, quote, values)
}

/// The manifests, with each `--patch` merged into the Job, which is the last of them. This asks no server.
fn patched(manifests: &str, name: &str, arguments: &K8s) -> Result<String> {
    let (others, job) = manifests.rsplit_once("\n---\n").context("the Job is the last of several manifests")?;
    let mut job = job.to_owned();
    for file in &arguments.fabric.patch {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["patch", "--local", "--filename=-", "--output=yaml", "--patch-file"]).arg(file);
        let cure = "give YAML or JSON with the fields of a Job, such as spec.template.spec";
        job = call(&mut kubectl, &job, KUBECTL_LIMIT)
            .map_err(|error| bad_input!("cannot apply --patch {}: {error}; {cure}", file.display()))?;
        let has_name =
            job.lines().any(|line| line.strip_prefix("  name: ").is_some_and(|own| own.trim_matches('"') == name));
        require!(has_name, "--patch {} renames the Job; leave out metadata.name, and give --name", file.display());
    }
    Ok(format!("{others}\n---\n{job}"))
}

fn kubectl(arguments: &K8s, words: &[&str], input: &str) -> Result<String> {
    let namespace = arguments.namespace.iter().map(|namespace| format!("--namespace={namespace}"));
    call(Command::new("kubectl").args(namespace).args(words), input, KUBECTL_LIMIT)
}

/// From lines of [`CONDITIONS`]. A Job that is suspended, or whose pods are pending, is alive.
fn read_conditions(lines: &str) -> Known {
    let mut known = Known::default();
    for line in lines.lines() {
        let mut words = line.split_whitespace();
        let Some(name) = words.next() else { continue };
        match words.find(|condition| matches!(*condition, "Complete" | "Failed")) {
            None => known.alive.push(name.into()),
            Some("Complete") => known.complete.push(name.into()),
            Some(_) => {}
        }
    }
    known
}

fn known_jobs(arguments: &K8s) -> Result<Known> {
    let output = format!(r#"-o=jsonpath={{range .items[*]}}{CONDITIONS}{{"\n"}}{{end}}"#);
    Ok(read_conditions(&kubectl(arguments, &["get", "jobs", "-l=app.kubernetes.io/name=lockstep", &output], "")?))
}

/// A patch or an annotation may bring the pods their credentials too.
fn check_credentials(arguments: &K8s) -> Result<()> {
    let K8s { credentials, service_account, fabric, .. } = arguments;
    if service_account.is_some() || !fabric.patch.is_empty() || !fabric.annotation.is_empty() {
        return Ok(());
    }
    let found = kubectl(arguments, &["get", "secret", "--ignore-not-found", "-o=name", "--", credentials], "");
    require!(
        !found.is_ok_and(|found| found.is_empty()),
        "the pods would have no credentials for the store; give a --service-account, or make the Secret: \
         kubectl create secret generic {credentials} --from-env-file=FILE"
    );
    Ok(())
}

fn create(arguments: &K8s, name: &str, manifests: &str) -> Result<()> {
    let kubectl = |words: &[&str], input: &str| kubectl(arguments, words, input);
    let earlier = kubectl(&["get", "job", name, "--ignore-not-found", &format!("-o=jsonpath={CONDITIONS}")], "")?;
    if !earlier.is_empty() {
        let has_ended = read_conditions(&earlier).alive.is_empty();
        require!(has_ended, "the Job {name} has not ended; delete it first, or choose another --run");
        // A Job cannot be changed or started again.
        kubectl(&["delete", "job", name, "--cascade=foreground"], "")?;
    }
    let secret = serde_json::json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": { "name": name, "labels": { "app.kubernetes.io/name": "lockstep", "app.kubernetes.io/instance": name } },
        "stringData": { "secret": Secret::generate() },
    });
    let all = format!("---\n{secret}\n---\n{manifests}\n");
    // First without effect, so that a refusal leaves no part behind.
    let apply = ["apply", "--server-side", "--force-conflicts", "--filename=-", "--dry-run=server"];
    kubectl(&apply, &all).and_then(|_| kubectl(&apply[..4], &all)).map(drop)
}

/// In double quotes, with everything escaped that YAML could take for a line break or refuse.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() => c.into(),
        '\0'..='\u{ffff}' => format!("\\u{:04x}", c as u32),
        _ => format!("\\U{:08x}", c as u32),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
