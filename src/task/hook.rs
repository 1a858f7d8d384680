//! The hook that adds headers to every task of a broker.

use std::sync::Arc;

use super::outgoing::Envelope;

pub(crate) type EnqueueHook = Arc<dyn Fn(&Envelope) -> Vec<(String, String)> + Send + Sync>;

impl Envelope {
    /// Adds those of the hook's headers that the task does not have yet.
    pub(crate) fn with_hook_headers(mut self, hook: &EnqueueHook) -> Self {
        for (name, value) in hook(&self) {
            if self.header(&name).is_none() {
                self.task = self.task.header(&name, value).with(|options| options.hook_headers.push(name));
            }
        }
        self
    }

    /// The task as its caller made it. A stored schedule keeps this, or every tick would carry the trace of the
    /// request that stored it.
    pub(crate) fn without_hook_headers(self) -> Self {
        let task = self.task.with(|options| {
            options.hook_headers.drain(..).for_each(|name| options.headers.remove(&name));
            options.on_dead = options.on_dead.take().map(|next| Box::new(next.without_hook_headers()));
        });
        Self { task, ..self }
    }
}
