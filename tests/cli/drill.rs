//! `lockstep drill`.

use crate::lab::{Lab, Outcome};

#[test]
fn every_kind_of_fault_leaves_the_same_weights() {
    let lab = Lab::new();
    let flags = "--ranks 3 --set recovery.silence_seconds=5 --set recovery.replace_seconds=1";
    let Outcome { stdout: table, stderr, .. } = lab.ok(&format!("drill quick.toml --data data --run scratch {flags}"));
    let compared = stderr.split("the weights of ").nth(1).unwrap().split(' ').next().unwrap();
    assert!(compared.parse::<usize>().unwrap() >= 11, "{stderr}");
    let row = |fault: &str| table.lines().find(|line| line.contains(fault)).unwrap_or_else(|| panic!("{table}"));
    let column = |fault, back| row(fault).split_whitespace().nth_back(back).unwrap().parse::<u64>().unwrap();
    assert_eq!(table.lines().filter(|line| line.ends_with(" yes")).count(), 11, "{table}");
    assert!(row("frozen").starts_with("rank") && row("supervisor killed").contains(" s "));
    assert_eq!([column("stop signal", 1), column("node returns", 1)], [0, 0], "{table}");
    assert!(column("checkpoint truncated", 1) > 0);
    assert_eq!(["leader lost", "network parted", "node returns"].map(|fault| column(fault, 6)), [2, 2, 3], "{table}");
    assert!(lab.names("scratch").is_empty());
}

#[test]
fn bad_input_is_told_as_train_tells_it() {
    Lab::empty().run("drill quick.toml --data nowhere").failed(2, &["no dataset", "nowhere"]);
}
