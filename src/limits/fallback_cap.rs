//! The rule for how much may be spent in a day at a hosted fallback: an outside API that takes the
//! requests which a pool cannot serve.

/// Spend at a fallback is counted in whole billionths of a dollar.
pub const NANODOLLARS_PER_DOLLAR: f64 = 1e9;

/// The part of a shared cap that one API key may use.
const ONE_KEYS_SHARE: f64 = 0.5;

/// The most that may be spent at one fallback in a calendar day in UTC.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FallbackCap {
    pub dollars_per_day: f64,
    /// Whether more than one API key may use the fallback. No key may then use up the cap alone.
    pub is_shared: bool,
}

/// What has been spent or reserved at one fallback in one day, in dollars.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct FallbackSpend {
    /// The spend of all API keys.
    pub total: f64,
    /// The part of the total that is one key's.
    pub by_key: f64,
}

impl FallbackCap {
    /// Tells whether the key may spend `amount` more dollars.
    pub fn has_room(&self, spent: FallbackSpend, amount: f64) -> bool {
        let share = if self.is_shared { ONE_KEYS_SHARE } else { 1.0 };
        is_within(spent.total + amount, self.dollars_per_day)
            && is_within(spent.by_key + amount, self.dollars_per_day * share)
    }
}

/// Compares to the nearest nanodollar, because as floats 0.2 + 0.1 is more than 0.3.
fn is_within(dollars: f64, limit: f64) -> bool {
    (dollars - limit) * NANODOLLARS_PER_DOLLAR < 0.5
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cap(dollars_per_day: f64, is_shared: bool) -> FallbackCap {
        FallbackCap {
            dollars_per_day,
            is_shared,
        }
    }

    fn spent(total: f64, by_key: f64) -> FallbackSpend {
        FallbackSpend { total, by_key }
    }

    #[test]
    fn a_lone_key_may_use_the_whole_cap_and_not_a_nanodollar_more() {
        assert!(cap(0.3, false).has_room(spent(0.2, 0.2), 0.1));
        assert!(!cap(0.3, false).has_room(spent(0.2, 0.2), 0.100_000_001));
    }

    #[test]
    fn a_key_may_use_half_of_a_shared_cap() {
        assert!(cap(10.0, true).has_room(spent(4.0, 4.0), 1.0));
        assert!(!cap(10.0, true).has_room(spent(4.0, 4.0), 1.01));
    }

    #[test]
    fn a_key_with_its_half_unused_gets_only_what_the_others_have_left() {
        assert!(cap(10.0, true).has_room(spent(9.0, 0.0), 1.0));
        assert!(!cap(10.0, true).has_room(spent(9.0, 0.0), 1.01));
    }

    #[test]
    fn an_absurd_amount_never_fits() {
        for amount in [f64::MAX, f64::INFINITY, f64::NAN] {
            assert!(!cap(1e12, false).has_room(spent(0.0, 0.0), amount));
        }
    }
}
