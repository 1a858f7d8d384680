//! What a task says about itself: its options, its holder, its attempts and why it waits.

use pgwake::{Backoff, Claim, Kind, NewTask, Queue, TaskId, WaitReason};

use crate::support::NEVER;
use crate::support::db::{Db, fetch};

#[test]
fn a_task_gives_its_options_its_holder_and_its_attempts() {
    fn check<K: Kind>(db: &Db, queue: &Queue<K>, id: TaskId) {
        let read = || db.broker.task(id).unwrap().unwrap();
        let waiting = read();
        assert_eq!((waiting.job_name(), waiting.tenant(), waiting.worker()), (Some("mail"), Some("acme"), None));
        assert_eq!(Vec::from_iter(waiting.headers()), [("long", "1"), ("z", "")]);
        assert!(waiting.expires_at() > Some(waiting.created_at()) && waiting.attempts().is_empty());

        let claim: Claim<K> = fetch(queue);
        claim.extend(NEVER).unwrap();
        let running = read();
        assert!(running.worker().unwrap().ends_with(&format!(":{}", std::process::id())));
        assert_eq!((running.due_at(), running.wait_reason()), (waiting.due_at(), None));
        assert!(running.lease_until().unwrap() >= running.started_at().unwrap() + NEVER);

        claim.fail("first\nwith two lines").unwrap();
        drop(fetch(queue));
        db.expire_leases();
        fetch(queue).fail_permanently("third").unwrap();
        let dead = read();
        let [first, second, third] = dead.attempts() else { panic!("{dead:?}") };
        assert_eq!(
            (first.error(), first.worker(), first.started_at()),
            ("first\nwith two lines", running.worker(), running.started_at())
        );
        assert!(second.error().contains("lease ran out") && second.duration().is_some());
        assert_eq!((third.number(), third.error(), dead.worker()), (3, "third", None));
    }
    let db = Db::new();
    let task = NewTask::new("x").job_name("mail").tenant("acme").header("z", "").header("long", "1").expires_in(NEVER);
    check(&db, &db.queue(), db.queue().enqueue(task.clone()).unwrap().id());
    check(&db, &db.keyed(), db.keyed().enqueue("key", task).unwrap().id());
}

#[test]
fn a_waiting_task_says_why() {
    let db = Db::new();
    let reason = |id| db.broker.task(id).unwrap().unwrap().wait_reason().unwrap();
    let queue = db.keyed().with_retry_backoff(Backoff::fixed(NEVER));
    let first = queue.enqueue("a", "x").unwrap().id();
    assert_eq!(reason(first), WaitReason::NoWorker);
    fetch(&queue).fail("no").unwrap();
    assert_eq!(reason(first), WaitReason::Retry);
    assert_eq!(reason(queue.enqueue("a", "x").unwrap().id()), WaitReason::Key(first));
    assert_eq!(reason(queue.enqueue("b", NewTask::new("x").delay(NEVER)).unwrap().id()), WaitReason::Delay);
    let free = queue.enqueue("c", "x").unwrap().id();
    assert_eq!(reason(free), WaitReason::Backlog);
    queue.set_limits(pgwake::Limits::new().tenant_concurrency(1)).unwrap();
    queue.enqueue("d", NewTask::new("x").tenant("acme").priority(1)).unwrap();
    let _fills_the_slot = fetch(&queue);
    let limited = queue.enqueue("e", NewTask::new("x").tenant("acme")).unwrap().id();
    assert_eq!((reason(limited), reason(free)), (WaitReason::Limit, WaitReason::Backlog));
    queue.pause().unwrap();
    assert_eq!(reason(free), WaitReason::Paused);

    let replacing = || NewTask::new("x").dedup_key("d").on_duplicate(pgwake::OnDuplicate::Replace);
    db.queue().enqueue(replacing()).unwrap();
    let _running = fetch(&db.queue());
    assert_eq!(reason(db.queue().enqueue(replacing()).unwrap().id()), WaitReason::Predecessor);
}

#[test]
fn the_tasks_of_one_page_each_get_their_own_reason() {
    let db = Db::new();
    let (served, unserved) = (db.broker.queue("a").unwrap(), db.broker.queue("b").unwrap());
    served.set_limits(pgwake::Limits::new().tenant_concurrency(1)).unwrap();
    let for_tenant = |tenant| NewTask::new("x").tenant(tenant);
    served.enqueue(for_tenant("full")).unwrap();
    let _fills_the_slot = fetch(&served);
    let expected = [
        (served.enqueue(for_tenant("full")), WaitReason::Limit),
        (served.enqueue(for_tenant("free")), WaitReason::Backlog),
        (served.enqueue(for_tenant("full")), WaitReason::Limit),
        (served.enqueue("x"), WaitReason::Backlog),
        (served.enqueue(for_tenant("full").delay(NEVER)), WaitReason::Delay),
        (db.broker.keyed_queue("a").unwrap().enqueue("key", "x"), WaitReason::NoWorker),
        (unserved.enqueue(for_tenant("full")), WaitReason::NoWorker),
    ];
    let page = db.broker.search(&pgwake::Filter::new(), 10, None).unwrap();
    let mut found = Vec::from_iter(page.tasks().iter().filter_map(|task| Some((task.id(), task.wait_reason()?))));
    found.sort_by_key(|&(id, _)| id);
    assert_eq!(found, expected.map(|(task, reason)| (task.unwrap().id(), reason)));
}
