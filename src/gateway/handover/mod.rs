//! Passes a running gateway from one process (the *predecessor*) to another (the *successor*) on the
//! same machine, so that no client notices.
//!
//! Each gateway listens on a Unix socket that is named after its public address. A process that
//! wants that address calls there first. It is let in if the gateway has started it (on SIGUSR2) or
//! is stopping (after SIGTERM). The two then take turns, and the predecessor serves throughout:
//!
//! | the successor | the predecessor |
//! | --- | --- |
//! | asks to take over | sends copies of its listening sockets |
//! | checks all that it can without changing anything | stops scaling, saves its usage and unlocks the store |
//! | migrates the store, is built, and probes the engines | stops billing, and sends its books |
//! | installs the books | confirms, and accepts no more connections |
//!
//! The *books* are what a gateway knows only in memory and must not forget: its sidecars, what it
//! has billed, its keys' quotas, the spent tickets and the stored responses. If the successor fails
//! before the confirmation, the predecessor goes on as before. If the predecessor dies, the
//! successor starts without the books, as after a crash.
//!
//! The predecessor then *drains*: it finishes its requests, including those in its queue. For that
//! it calls the same Unix socket every few milliseconds, at which the newest process answers. In
//! each such *round* it gets the sidecars' reports and slots on the bare engines, and gives up its
//! idle connections. So any number of handovers may follow while it drains.
//!
//! | file | job |
//! | --- | --- |
//! | `link`, `messages` | the Unix socket, and what is said on it |
//! | `successor`, `predecessor` | the two columns of the table above |
//! | `books` | copies the books out of one gateway and into another |
//! | `drain`, `lender` | the two sides of a round |
//! | `state`, `borrowers` | what a gateway remembers of all this |

mod books;
mod borrowers;
mod drain;
mod lender;
mod link;
mod listeners;
mod messages;
mod predecessor;
mod state;
mod successor;

pub use self::{
    drain::Drain,
    link::HandoverSocket,
    listeners::Listeners,
    predecessor::Offer,
    state::{HandoverState, InvitationCode},
    successor::{Predecessor, Sockets, tell_inviter_of_error},
};
