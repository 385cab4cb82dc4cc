//! `lockstep drill`.

use crate::lab::Lab;

#[test]
fn every_kind_of_fault_leaves_the_same_weights() {
    let lab = Lab::new();
    let table = lab.ok("drill quick.toml --data data --run scratch --ranks 3 --set recovery.silence_seconds=5").stdout;
    let row = |fault: &str| table.lines().find(|line| line.contains(fault)).unwrap_or_else(|| panic!("{table}"));
    let steps_lost = |fault| row(fault).split_whitespace().nth_back(1).unwrap().parse::<u64>().unwrap();
    assert_eq!(table.lines().filter(|line| line.ends_with(" yes")).count(), 5, "{table}");
    assert!(row("frozen").starts_with("rank") && row("supervisor killed").contains(" s "));
    assert_eq!(steps_lost("stop signal"), 0);
    assert!(steps_lost("checkpoint truncated") > 0);
    assert!(lab.names("scratch").is_empty());
}

#[test]
fn bad_input_is_told_as_train_tells_it() {
    Lab::empty().run("drill quick.toml --data nowhere").failed(2, &["no dataset", "nowhere"]);
}
