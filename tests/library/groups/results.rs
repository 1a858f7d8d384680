//! What a follower reads of its group's members.

use std::collections::BTreeMap;

use pgwake::Worker;

use super::*;
use crate::support::LONG;

#[test]
fn a_follower_reads_whole_results_however_the_members_were_acked() {
    let db = Db::new();
    let group = fan_in(&db, 4);
    let result = |task: &Task| vec![task.id().get() as u8; 100_000];
    let [direct, in_transaction, silent] = [(); 3].map(|()| fetch(&db.queue()));
    let mut expected = BTreeMap::from([&direct, &in_transaction].map(|task| (task.id(), result(task))));
    [&direct, &in_transaction].iter().for_each(|task| task.set_result(result(task)).unwrap());
    let last = group.unfinished(9, None).unwrap()[3].id();
    expected.insert(last, vec![last.get() as u8; 100_000]);
    direct.ack().and(silent.ack()).unwrap();
    commit(acking(&db, &in_transaction)).unwrap();
    let worker = Worker::builder(&db.queue()).start(move |task: &Task| Ok(task.set_result(result(task))?)).unwrap();
    assert!(worker.wait_until_empty(LONG).unwrap());

    let followed = db.broker.group(fetch(&next(&db)).after_group().unwrap());
    assert!(followed.results().unwrap() == expected);
    assert_eq!(db.count("finished"), 0, "no member was kept");
    db.move_clock("8 days");
    crate::support::eventually("the group is cleaned up", || {
        db.execute("SELECT pgwake.do_upkeep('{q}')");
        db.count("group_result") == 0
    });
    assert_refused(group.results(), "does not exist");
}

#[test]
fn results_beyond_one_page_are_all_read() {
    let db = Db::new();
    let group = db.broker.open_group().unwrap();
    db.execute(&format!("INSERT INTO pgwake.group_result SELECT {}, generate_series(1, 10001), 'r'", group.id()));
    assert_eq!(group.results().unwrap().len(), 10_001);
}
