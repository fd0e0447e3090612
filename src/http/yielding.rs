//! Batches the socket writes of requests that are ready at the same time.
//!
//! This saves 6% of the gateway's CPU time for a proxied request of 1 KB (4% to 9% at 95%
//! confidence), and nothing measurable at 32 KB. That was measured with and without it in turns, on
//! two cores, with 32 connections and four engines that have no sidecar.

use std::{future::poll_fn, task::Poll};

/// Lets the other tasks that are ready on this thread run first. It is called just before an
/// inference request or the head of a response is written, and not for each chunk of a stream.
///
/// A write runs the kernel's network code and may wake another process, which leaves the CPU's
/// caches cold. It is cheaper if all ready requests do their own work first, and then all write.
/// tokio's `yield_now` is not used, because it would also poll for I/O.
pub async fn yield_to_ready_tasks() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        // A task that wakes itself goes to the back of the run queue.
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
