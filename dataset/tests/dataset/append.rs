//! Datasets that grow.

use std::fs;

use lockstep_dataset::{ActionKind, Dataset, ImportOptions, Part, Result, import, import_part};

use crate::recording::{ACTION, Recording, lists};
use crate::{Made, assert_refused, assert_says, first_epoch, holding_out, text};

fn appending() -> ImportOptions {
    ImportOptions { append: true, ..ImportOptions::default() }
}

fn append(recording: &Recording, made: &Made, options: &ImportOptions) -> Result<Dataset> {
    import(text(recording.folder.path()), made.url(), options, &|_, _| {})
}

fn episodes(dataset: &Dataset) -> Vec<u64> {
    let trained_on = first_epoch(dataset).unwrap().into_iter().map(|sample| sample.episode);
    trained_on.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_recording_that_has_grown_adds_only_its_new_episodes() {
    let recording = Recording::with_poses_and_touch(&[30, 20, 25, 40, 35]);
    let whole = recording.import(&holding_out(0)).unwrap();
    recording.list_episodes(0..3);
    let made = recording.import(&holding_out(0)).unwrap();
    let stamps =
        || Vec::from_iter(made.files("shards").iter().map(|path| fs::metadata(path).unwrap().modified().unwrap()));
    let (before, samples) = (stamps(), first_epoch(&made.dataset).unwrap());

    recording.list_episodes(0..5);
    let grown = append(&recording, &made, &appending()).unwrap();
    assert_eq!((grown.version(), grown.statistics()), (2, whole.dataset.statistics()));
    assert_eq!(first_epoch(&grown).unwrap(), first_epoch(&whole.dataset).unwrap());
    assert_eq!(stamps()[..3], before);

    let pinned = Dataset::open(made.url()).unwrap().as_of(1, made.dataset.fingerprint()).unwrap().unwrap();
    pinned.verify(&|_, _| {}).unwrap();
    assert_eq!(first_epoch(&pinned).unwrap(), samples);
    assert!(grown.as_of(1, whole.dataset.fingerprint()).unwrap().is_none());
    assert_eq!(append(&recording, &made, &appending()).unwrap().version(), 2);
}

#[test]
fn another_recording_gets_ids_of_its_own_and_the_split_stays() {
    let made = Recording::new(20.0, &[20, 20, 20]).import(&holding_out(1)).unwrap();
    let (other, options) = (Recording::new(30.0, &[21, 22, 23]), ImportOptions { holdout: Some(1), ..appending() });
    let run = |number| import_part(text(other.folder.path()), made.url(), &options, Part::new(number, 2)?, &|_, _| {});
    assert!(run(1).unwrap().is_none());
    assert_eq!(Dataset::open(made.url()).unwrap().version(), 1);
    let grown = run(0).unwrap().unwrap();
    assert_eq!((episodes(&grown), grown.held_out()), (vec![0, 1, 3, 4], vec![2, 5]));
    assert_says(&grown.summary().warnings.join("\n"), &["episodes are 3 higher"]);
    assert_eq!(append(&other, &made, &options).unwrap().fingerprint(), grown.fingerprint());
}

#[test]
fn an_episode_that_was_skipped_comes_in_once_it_is_mended() {
    let recording = Recording::new(20.0, &[20, 20, 20]);
    fs::remove_file(recording.table(1)).unwrap();
    let made = recording.import(&ImportOptions { skip_bad: true, ..holding_out(0) }).unwrap();
    recording.set_columns(1, Vec::new());
    let grown = append(&recording, &made, &appending()).unwrap();
    assert_eq!((episodes(&grown), grown.summary().skipped), (vec![0, 1, 2], vec![]));
}

#[test]
fn what_does_not_belong_is_refused_and_changes_nothing() {
    let recording = Recording::new(20.0, &[20, 20]);
    let made = recording.import(&holding_out(0)).unwrap();
    assert_refused(recording.import(&appending()), &["there is no dataset"]);
    let as_deltas = ImportOptions { actions: Some(ActionKind::Delta), ..appending() };
    assert_refused(append(&recording, &made, &as_deltas), &["its actions are delta, and the dataset's absolute"]);
    assert_refused(append(&Recording::with_poses_and_touch(&[20]), &made, &appending()), &["its state is left_x"]);
    recording.set_columns(0, vec![(ACTION, lists((0..20).map(|_| vec![0.0; 3])))]);
    assert_refused(append(&recording, &made, &appending()), &["episode 0 has changed"]);
    assert_eq!(Dataset::open(made.url()).unwrap().fingerprint(), made.dataset.fingerprint());
}
