//! A run is a function of its config, its dataset and its seed.

use crate::lab::{Lab, train, wait_until};

#[test]
fn one_three_four_and_thirty_two_ranks_agree() {
    let lab = Lab::new();
    for ranks in [1, 3, 4, 32] {
        lab.train(&format!("on-{ranks}"), &format!("--ranks {ranks} --steps 7 --set batch.global=32"));
        assert_eq!(lab.status(&format!("on-{ranks}"))["ranks"], ranks);
        lab.assert_same("on-1", &format!("on-{ranks}"));
    }
}

#[test]
fn an_uneven_number_of_micro_batches_agrees_too() {
    let lab = Lab::new();
    for ranks in [1, 2, 5] {
        lab.train(
            &format!("on-{ranks}"),
            &format!("--ranks {ranks} --steps 5 --set batch.global=14 --set batch.micro=2"),
        );
        lab.assert_same("on-1", &format!("on-{ranks}"));
    }
}

#[test]
fn threads_buckets_and_checkpoints_leave_no_mark() {
    let lab = Lab::new();
    lab.start_with(&train("plain", ""), &[("RAYON_NUM_THREADS", "1")]).finish().exited(0);
    let other = train("other", "--ranks 2 --set collective.bucket_mb=8 --set checkpoint.every=1");
    lab.start_with(&other, &[("RAYON_NUM_THREADS", "5")]).finish().exited(0);
    lab.assert_same("plain", "other");
}

#[test]
fn the_seed_and_every_step_do() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 3");
    let earlier = lab.digest("run");
    lab.train("run", "--stop-at 4");
    lab.train("seeded", "--stop-at 4 --set seed=1");
    assert_ne!(lab.digest("run"), earlier);
    assert_ne!(lab.digest("run"), lab.digest("seeded"));
}

#[test]
fn a_run_stopped_on_four_ranks_finishes_on_two() {
    let lab = Lab::new();
    lab.train("whole", "");
    // Between two revivals, so that the codes' usage must survive.
    lab.train("parts", "--ranks 4 --stop-at 5").says_once(&["stopped at step 5"]);
    let status = lab.status("parts");
    assert_eq!((&status["state"], &status["step"]), (&"stopped".into(), &5.into()));

    lab.train("parts", "--ranks 2").says_once(&["resuming from step 5", "finished at step 12"]);
    let status = lab.status("parts");
    assert_eq!((&status["state"], &status["restarts"]), (&"finished".into(), &1.into()));
    lab.assert_same("whole", "parts");
}

#[test]
fn a_run_killed_in_the_middle_of_a_save_resumes() {
    let lab = Lab::new();
    let flags = "--steps 100000 --set checkpoint.every=2 --set collective.bucket_mb=0";
    let half_saved = || {
        let steps = lab.names("killed/checkpoints");
        let files = lab.names(&format!("killed/checkpoints/{}", steps.last()?));
        let begun = files.iter().any(|name| name.ends_with(".safetensors"));
        (begun && !files.contains(&"manifest.json".into())).then(|| steps.last()?[5..].parse::<u64>().ok())?
    };
    // The save may win the race with the signal.
    let torn = (0..20).find_map(|_| {
        let mut job = lab.start(&train("killed", &format!("{flags} --ranks 3")));
        job.wait_for("saved step");
        let ranks = job.ranks();
        wait_until("a save", || half_saved().is_some());
        job.kill(&ranks);
        half_saved()
    });
    let (torn, status) = (torn.unwrap(), lab.status("killed"));
    assert_eq!(status["state"], "dead");
    assert!(status["checkpoint_step"].as_u64().unwrap() < torn);

    let flags = format!("{flags} --stop-at {}", torn + 3);
    lab.train("killed", &format!("{flags} --ranks 2"));
    lab.train("whole", &flags);
    lab.assert_same("whole", "killed");
}
