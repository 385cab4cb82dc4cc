use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use lockstep_run::checkpoint::{OptimizerState, sha256};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn cache() -> (Cache, CacheAddress) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = CacheAddress { address: listener.local_addr().unwrap(), secret: "sesame".into() };
    (Cache::serve(listener, &address.secret, PATIENCE).unwrap(), address)
}

fn id(attempt: u64, step: u64) -> SnapshotId {
    SnapshotId { attempt, step }
}

/// One of two ranks' share, whose only file is `text`.
fn share(id: SnapshotId, rank: usize, text: &str) -> Share {
    let (name, size) = (format!("rank-{rank}"), text.len() as u64);
    let file =
        File { name, state: OptimizerState::Weights, size, sha256: sha256(text.as_bytes()), tensors: Vec::new() };
    Share { id, rank, ranks: 2, progress: Progress::default(), files: vec![file] }
}

fn put(address: &CacheAddress, id: SnapshotId, rank: usize, text: &str) {
    address.put(&share(id, rank, text), &[text.as_bytes()], PATIENCE).unwrap();
}

fn keep(through: SnapshotId, kept: Option<SnapshotId>, rows: &[u64], stored: u64) -> Keep {
    let rows = rows.iter().map(|&step| (step, step.to_string())).collect();
    Keep { through, kept: kept.map(|id| Kept { id, recipe: "recipe".into() }), rows, stored }
}

fn found(caches: &[&(Cache, CacheAddress)], recipe: &str) -> Found {
    let inventories = Vec::from_iter(caches.iter().map(|(cache, _)| cache.inventory()));
    let addresses = caches.iter().map(|(_, address)| address.clone());
    Found::among(&Vec::from_iter(addresses.zip(&inventories)), recipe)
}

#[test]
fn the_newest_word_of_a_leader_decides_and_all_else_is_dropped() {
    let [a, b] = [cache(), cache()];
    for (step, rows, stored) in [(3, [1, 2, 3], 0), (6, [4, 5, 6], 2)] {
        put(&a.1, id(1, step), 0, &format!("first {step}"));
        put(&b.1, id(1, step), 1, &format!("second {step}"));
        a.0.keep(keep(id(1, step), Some(id(1, step)), &rows, stored));
    }
    // The other has missed both words, and a third snapshot was under way.
    put(&b.1, id(1, 9), 1, "unfinished");
    let Found::Whole(snapshot, rows) = found(&[&a, &b], "recipe") else { panic!("it is whole") };
    assert_eq!((snapshot.id, Vec::from_iter(rows.into_keys())), (id(1, 6), vec![3, 4, 5, 6]));
    let texts = Vec::from_iter(snapshot.files.iter().map(|file| snapshot.fetch(file, PATIENCE).unwrap()));
    assert_eq!(texts, ["first 6", "second 6"]);
    assert!(matches!(found(&[&a], "recipe"), Found::Part(6)));
    assert!(matches!(found(&[&a, &b], "another recipe"), Found::Nothing));

    b.0.keep(keep(id(2, 0), Some(id(1, 6)), &[], 0));
    assert_eq!([&a, &b].map(|(cache, _)| cache.inventory().shares.len()), [1, 1]);
    b.0.keep(keep(id(3, 0), None, &[], 0));
    assert!(matches!(found(&[&a, &b], "recipe"), Found::Nothing));
}

#[test]
fn a_copy_that_fails_its_checksum_gives_way_to_the_other() {
    let [a, b] = [cache(), cache()];
    a.1.put(&share(id(1, 1), 0, "first"), &[b"firsT"], PATIENCE).unwrap();
    put(&a.1, id(1, 1), 1, "second");
    put(&b.1, id(1, 1), 0, "first");
    a.0.keep(keep(id(1, 1), Some(id(1, 1)), &[], 0));
    let first_file = |caches: &[_]| {
        let Found::Whole(snapshot, _) = found(caches, "recipe") else { panic!("it is whole") };
        snapshot.fetch(&snapshot.files[0], PATIENCE)
    };
    assert_eq!(first_file(&[&a, &b]).unwrap(), "first");
    assert!(first_file(&[&a]).unwrap_err().ends_with("fails its checksum"));
}

#[test]
fn a_stranger_can_neither_read_nor_plant_a_share() {
    let (cache, address) = cache();
    put(&address, id(1, 1), 0, "the weights");
    let (theirs, file) = (share(id(1, 2), 0, "planted"), &share(id(1, 1), 0, "the weights").files[0]);
    let stranger = CacheAddress { secret: "barley".into(), ..address.clone() };
    assert!(stranger.get(file, PATIENCE).is_err() && stranger.put(&theirs, &[b"planted"], PATIENCE).is_err());

    // Requests that are right in all else, after no greeting, a made-up one, or the cache's own sent back.
    let requests =
        [format!("{{\"Get\":\"{}\"}}\n", file.sha256), format!("{}\nplanted", serde_json::json!({"Put": theirs}))];
    for (request, greeting) in requests.iter().flat_map(|request| [0, 1, 2].map(|greeting| (request, greeting))) {
        let mut stream = TcpStream::connect(address.address).unwrap();
        let mut echo = [0; 40];
        match greeting {
            1 => stream.write_all(&[1; 72]).unwrap(),
            2 => [40, 32].into_iter().for_each(|length| {
                stream.read_exact(&mut echo[..length]).and_then(|()| stream.write_all(&echo[..length])).unwrap();
            }),
            _ => {}
        }
        let mut answer = Vec::new();
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut answer)).ok();
        assert!(!String::from_utf8_lossy(&answer).contains("the weights"));
    }
    assert_eq!(cache.inventory().shares.len(), 1);
    assert_eq!(address.get(file, PATIENCE).unwrap(), "the weights");
}
