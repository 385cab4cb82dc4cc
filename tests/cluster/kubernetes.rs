//! `lockstep submit k8s` with real pods, or only against the API server where the host cannot run pods.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::lab::{ENDLESS, IN_MEMORY, LOCKSTEP, Lab, UNSAVED, children};
use crate::{AWKWARD, assert_swept, poll, s3, sweep_flags, synth, testbed, upload_recording, variable};

const IMAGE: &str = "lockstep:test";

/// A Job in a namespace of its own, which enforces the restricted Pod Security Standard.
struct Job<'a> {
    lab: &'a Lab,
    namespace: &'static str,
    name: String,
}

impl<'a> Job<'a> {
    fn prepare(lab: &'a Lab, namespace: &'static str) -> Self {
        testbed(lab, "k8s.sh", &["image", IMAGE, LOCKSTEP]);
        let job = Job { lab, namespace, name: String::new() };
        job.kubectl(&format!("create namespace {namespace}"));
        job.kubectl(&format!("label namespace {namespace} pod-security.kubernetes.io/enforce=restricted"));
        let same =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ALLOW_HTTP", "AWS_METADATA_ENDPOINT"];
        let lines = same.map(|name| format!("{name}={}\n", variable(name))).concat();
        lab.write("credentials", format!("{lines}AWS_ENDPOINT_URL={}\n", variable("TESTBED_S3_POD_ENDPOINT")));
        job.kubectl("create secret generic lockstep-credentials --from-env-file=credentials");
        job
    }

    fn command(&self, flags: &str) -> String {
        format!(
            "submit k8s quick.toml --namespace {} --image {IMAGE} --cpus-per-node 1 --memory 64Mi {flags}",
            self.namespace
        )
    }

    fn submit(&mut self, flags: &str) {
        self.name = self.lab.ok(&self.command(flags)).stdout.trim().into();
    }

    fn kubectl(&self, line: &str) -> String {
        self.lab.call(&format!("kubectl -n {} {line}", self.namespace))
    }

    fn pods(&self) -> Vec<Value> {
        let list: Value = serde_json::from_str(&self.kubectl("get pods -o json")).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    fn running(&self, index: usize) -> Option<String> {
        let is_it = |pod: &Value| {
            let lives = pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null();
            lives && pod["spec"]["hostname"] == format!("{}-{index}", self.name)
        };
        self.pods().into_iter().find(is_it).map(|pod| pod["metadata"]["name"].as_str().unwrap().into())
    }

    /// Signals a pod's supervisor and its ranks from outside, as no probe or kubelet would.
    fn signal(&self, index: usize, signal: Signal) {
        let uid = self.kubectl(&format!("get job {} -o jsonpath={{.metadata.uid}}", self.name));
        let marks = [format!("LOCKSTEP_JOB={uid}\0"), format!("JOB_COMPLETION_INDEX={index}\0")];
        let is_it = |entry: &std::fs::DirEntry| {
            let read = |name| std::fs::read_to_string(entry.path().join(name)).unwrap_or_default();
            read("cmdline").starts_with("lockstep\0train") && marks.iter().all(|mark| read("environ").contains(mark))
        };
        let process = std::fs::read_dir("/proc").unwrap().flatten().find(is_it).unwrap();
        let supervisor = Pid::from_raw(process.file_name().to_str().unwrap().parse().unwrap()).unwrap();
        children(supervisor).into_iter().for_each(|(rank, _)| kill_process(rank, signal).unwrap());
        kill_process(supervisor, signal).unwrap();
    }

    #[track_caller]
    fn ends(&self, condition: &str) {
        self.kubectl(&format!("wait job/{} --for=condition={condition} --timeout=200s", self.name));
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let kubectl = |line: &str| Command::new("kubectl").args(["-n", self.namespace]).args(line.split(' ')).status();
        if std::thread::panicking() {
            kubectl("describe pods").and(kubectl("logs --prefix --tail=40 -l app.kubernetes.io/name=lockstep")).ok();
        }
        kubectl("delete jobs --all --wait=false").ok();
    }
}

#[test]
#[ignore = "run tests/cluster/run"]
fn pods_go_on_without_one_that_is_silent_evicted_or_pending_and_take_in_its_replacement() {
    let (lab, run) = (Lab::new(), s3("run"));
    let mut job = Job::prepare(&lab, "rejoining");
    // The machine may have fewer cores than there are pods.
    let container = json!({"name": "lockstep", "resources": {"requests": {"cpu": "100m"}}});
    lab.write("small.json", json!({"spec": {"template": {"spec": {"containers": [container]}}}}).to_string());
    let flags = format!("--data {} --run {run} {ENDLESS} {UNSAVED} --ranks 1 --patch small.json", synth(&lab));
    job.submit(&flags);
    let mut story = Vec::new();
    let mut then = |texts: &[&'static str]| {
        story.extend(texts);
        lab.wait_for_log(&run, &story);
    };
    poll("four nodes", || lab.run(&format!("status {run} --json")).stdout.contains(r#""ranks":4,"nodes":4"#));
    lab.run(&job.command(&flags)).failed(2, &["has not ended"]);

    // As on a dead node, the pod says nothing more and is not replaced.
    lab.next_snapshot(&run);
    let (leader, silent) = (job.running(0).unwrap(), job.running(2).unwrap());
    job.signal(2, Signal::STOP);
    then(&["has been silent", "going on with 3 of 4 nodes", IN_MEMORY, "samples/s"]);
    assert_eq!(job.running(2), Some(silent));
    job.signal(2, Signal::KILL);
    then(&["has joined", "going on with 4 of 4 nodes", "samples/s"]);

    let lost = lab.status(&run)["steps_lost"].clone();
    let survivor = job.running(1);
    let evict = |pod: &str| {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        lab.write("eviction", eviction.to_string());
        job.kubectl(&format!("create --raw /api/v1/namespaces/rejoining/pods/{pod}/eviction -f eviction"));
    };
    let follower = job.running(3).unwrap();
    evict(&follower);
    then(&["saving and stopping", "resuming", "samples/s"]);
    poll("its replacement", || job.running(3).is_some_and(|pod| pod != follower) && lab.status(&run)["nodes"] == 4);
    assert_eq!(job.running(0).as_ref(), Some(&leader));

    evict(&leader);
    then(&["saving and stopping", "leads the job from now on", "going on with 3 of 4 nodes", "samples/s"]);
    job.kubectl(&format!("delete pod {} --wait=false", job.running(3).unwrap()));
    then(&["saving and stopping", "resuming", "samples/s"]);
    assert_eq!(job.running(1), survivor);
    job.kubectl(&format!("delete job {} --cascade=foreground", job.name));
    let status = lab.status(&run);
    assert_eq!((&status["state"], &status["step"]), (&"stopped".into(), &status["checkpoint_step"]));
    assert_eq!(status["steps_lost"], lost);

    // The cluster has GPUs for two of these.
    job.submit(&format!("{flags} --nodes 2:3 --gpus-per-node 16 --stop-at {}", status["step"].as_u64().unwrap() + 5));
    job.ends("Complete");
    assert_eq!(lab.status(&run)["nodes"], 2);
    lab.assert_undisturbed(&run, "");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn pods_with_bad_input_fail_the_job_at_once_and_got_their_arguments_as_text() {
    let (lab, data) = (Lab::empty(), s3(AWKWARD));
    let mut job = Job::prepare(&lab, "failing");
    let line = job.command(&format!("--nodes 1 --no-check --run {} --data", s3("run")));
    job.name =
        lab.spawn(Command::new(LOCKSTEP).args(line.split(' ')).arg(&data)).finish().exited(0).stdout.trim().into();
    job.ends("Failed");
    let [pod] = &job.pods()[..] else { panic!("bad input was tried again") };
    let ending = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
    assert!(ending["exitCode"] == 2 && ending["message"].as_str().unwrap().contains(&data), "{ending}");
}

#[test]
#[ignore = "run tests/cluster/run"]
fn the_api_server_takes_the_examples_and_any_text() {
    let lab = Lab::empty();
    lab.copy_in("k8s/examples", "examples");
    lab.call("kubectl apply --dry-run=server --validate=strict -f examples");

    let run = "/data/it's \"a\": #b\r\n- c\u{85}\u{2028}é🤖 $HOME \\n";
    let line =
        "submit k8s fact_base --data /data/in --volume claim:/data --env A=1 --service-account a --dry-run --run";
    lab.write("job.yaml", lab.spawn(Command::new(LOCKSTEP).args(line.split(' ')).arg(run)).finish().exited(0).stdout);
    let list: Value = serde_json::from_str(&lab.call("kubectl apply --dry-run=server -o json -f job.yaml")).unwrap();
    assert_eq!(list["items"][2]["spec"]["template"]["spec"]["containers"][0]["args"][3], format!("--run={run}"));
}

#[test]
#[ignore = "run tests/cluster/run"]
fn pods_of_an_indexed_job_import_as_one_process_does() {
    let (lab, data) = (Lab::empty(), s3("data"));
    // The test bed's image has no ffmpeg.
    let (source, fingerprint) = upload_recording(&lab, "png");
    let mut job = Job::prepare(&lab, "importing");
    let manifest = include_str!("../../k8s/import.yaml").replace('8', "3").replace("IMAGE", IMAGE);
    lab.write("import.yaml", manifest.replace("SOURCE_URL", &source).replace("DATASET_URL", &data));
    job.name = "import".into();
    job.kubectl("apply -f import.yaml");
    job.ends("complete");
    assert_eq!(lab.json(&format!("data inspect {data}"))["fingerprint"], fingerprint);
}

#[test]
#[ignore = "run tests/cluster/run"]
fn the_api_server_takes_every_flag_for_a_fabric_and_a_patch() {
    let lab = Lab::empty();
    let container = "{name: lockstep, env: [{name: FI_PROVIDER, value: efa}]}";
    lab.write(
        "patch.yaml",
        format!("\u{feff}spec:\r\n  template:\r\n    spec: {{hostIPC: true, containers: [{container}]}}\r\n"),
    );
    let submit = |flags: &str| {
        let line = format!("submit k8s fact_base --data /in/data --run /in/run --volume claim:/in --dry-run {flags}");
        lab.spawn(Command::new(LOCKSTEP).args(line.split_whitespace()).arg(format!("--annotation=note={AWKWARD}, b")))
            .finish()
    };
    let flags = "--resource rdma/ib=8 --resource hugepages-2Mi=5Gi --node-selector pool=h100 --toleration spot \
                 --toleration team=7:NoExecute --pull-secret login --label azure.workload.identity/use=true";
    for patch in ["", "--patch patch.yaml"] {
        lab.write("job.yaml", submit(&format!("{flags} {patch}")).exited(0).stdout);
        let list = lab.call("kubectl apply --dry-run=server --validate=strict -o json -f job.yaml");
        let job = &serde_json::from_str::<Value>(&list).unwrap()["items"][2];
        let (pod, spec) = (&job["spec"]["template"]["metadata"], &job["spec"]["template"]["spec"]);
        for metadata in [&job["metadata"], pod] {
            assert_eq!(metadata["labels"]["azure.workload.identity/use"], "true");
            assert_eq!(metadata["annotations"]["note"], format!("{AWKWARD}, b"));
        }
        let container = &spec["containers"][0];
        assert_eq!(
            container["resources"]["limits"],
            json!({"nvidia.com/gpu": "8", "rdma/ib": "8", "hugepages-2Mi": "5Gi"})
        );
        assert_eq!([&spec["nodeSelector"]["pool"], &spec["imagePullSecrets"][0]["name"]], ["h100", "login"]);
        assert_eq!(spec["tolerations"][3], json!({"key": "spot", "operator": "Exists"}));
        assert_eq!(
            spec["tolerations"][4],
            json!({"key": "team", "operator": "Equal", "value": "7", "effect": "NoExecute"})
        );
        let variables = container["env"].to_string();
        assert!(variables.contains("MASTER_ADDR"));
        assert_eq!([spec["hostIPC"] == true, variables.contains("FI_PROVIDER")], [!patch.is_empty(); 2]);
    }
    lab.write("renaming.yaml", "metadata: {name: other}");
    lab.write("broken.yaml", "spec: [");
    ["renaming.yaml", "broken.yaml", "gone.yaml"]
        .into_iter()
        .for_each(|file| submit(&format!("--patch {file}")).failed(2, &[file]));
}

#[test]
#[ignore = "run tests/cluster/run"]
fn pods_of_a_sweep_wait_for_their_pool_and_only_what_is_missing_is_started_again() {
    let (lab, url) = (Lab::new(), s3("grid"));
    let mut job = Job::prepare(&lab, "sweeping");
    let line = job.command(&format!("--data {} --run {url} --steps 4 --nodes 1 --gpus-per-node 0", synth(&lab)));
    let start = |flags: &str| {
        let line = format!("{line} --node-selector pool=sweeps {flags}");
        let printed = lab.spawn(Command::new(LOCKSTEP).args(line.split_whitespace()).args(sweep_flags())).finish();
        Vec::from_iter(printed.exited(0).stdout.lines().map(|line| line.split(' ').next().unwrap().to_owned()))
    };
    // From a machine that cannot see the store, the pods must list their runs themselves.
    let names = start("--no-check");
    assert_eq!((names.len(), start("--no-check").len()), (4, 0));
    job.kubectl(&format!("delete job {} --cascade=foreground", names[3]));
    lab.call("kubectl label nodes --all pool=sweeps");
    for name in &names[..3] {
        job.name = name.clone();
        job.ends("Complete");
    }
    assert!(lab.ok(&format!("status {url}")).stdout.contains("runs   3 finished\n"));

    job.kubectl(&format!("delete job {} --cascade=foreground", names[0]));
    assert_eq!(start(""), names[3..]);
    job.name = names[3].clone();
    job.ends("Complete");
    assert_swept(&lab, &url);
}

#[test]
#[ignore = "run tests/cluster/run"]
fn pods_can_submit_with_the_configuration_that_they_are_given() {
    let lab = Lab::empty();
    let mut job = Job::prepare(&lab, "submitting");
    let kubectl = lab.call("which kubectl");
    testbed(&lab, "k8s.sh", &["image", "submitter:test", LOCKSTEP, &kubectl]);
    job.kubectl("label namespace submitting pod-security.kubernetes.io/enforce-");
    job.kubectl(
        "create role submitter --verb=get,list,create,patch,delete --resource=jobs,services,configmaps,secrets",
    );
    job.kubectl("create rolebinding submitter --role=submitter --serviceaccount=submitting:default");
    let path = format!("PATH=/usr/local/bin:{}", kubectl.trim_end_matches("/kubectl"));
    let flags =
        format!("--data {} --run {} --no-check --image {IMAGE} --queue none --name inner", s3("data"), s3("run"));
    job.kubectl(&format!(
        "create job outer --image=submitter:test -- env {path} lockstep submit k8s fact_base {flags}"
    ));
    job.name = "outer".into();
    job.ends("Complete");
    assert_eq!(job.kubectl("get job inner -o name"), "job.batch/inner");
}
