//! Making start-up fail on every rank or on none.

use super::Exchange;
use crate::Rank;
use crate::error::SetupError;

/// The room that each rank has for its error.
const TEXT_BYTES: usize = 400;

/// Succeeds only if `outcome` is a success on every rank. Collective.
///
/// A rank that failed keeps its own error. The others get that of the lowest rank that failed.
pub fn agree<T>(
    exchange: &mut dyn Exchange,
    outcome: Result<T, SetupError>,
) -> Result<T, SetupError> {
    let everyone = share(exchange, outcome.as_ref().err());
    let value = outcome?;
    everyone.map(|()| value)
}

fn share(exchange: &mut dyn Exchange, mine: Option<&SetupError>) -> Result<(), SetupError> {
    let failed = exchange.allgather(&[mine.is_some().into()])?;
    let Some(first_failed) = failed.iter().position(|&flag| flag != 0) else {
        return Ok(());
    };
    let text = text_of(exchange, first_failed as Rank, mine.map_or("", |error| &error.0))?;
    Err(SetupError(format!("rank {first_failed} failed: {text}")))
}

/// The start of the text that `rank` gives. Collective.
pub fn text_of(exchange: &mut dyn Exchange, rank: Rank, mine: &str) -> Result<String, SetupError> {
    let mut text = mine.as_bytes().to_vec();
    text.resize(TEXT_BYTES, 0);
    let texts = exchange.allgather(&text)?;
    let text = texts.chunks(TEXT_BYTES).nth(rank as usize).unwrap_or_default();
    // Truncation may have split the last character, so only the valid prefix is used.
    let text = text.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    Ok(text.trim_end_matches('\0').into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::Place;

    /// Rank 0, among ranks whose errors are given.
    struct Scripted {
        others: Vec<Option<String>>,
        lengths: Vec<usize>,
    }

    impl Exchange for Scripted {
        fn place(&self) -> Place {
            Place { rank: 0, size: 1 + self.others.len() as u32 }
        }

        fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
            self.lengths.push(mine.len());
            let mut all = mine.to_vec();
            for error in &self.others {
                let mut theirs = error.clone().unwrap_or_default().into_bytes();
                theirs.resize(mine.len(), 0);
                all.extend(theirs);
            }
            Ok(all)
        }
    }

    fn agree_with(
        others: &[Option<&str>],
        mine: Result<u8, &str>,
    ) -> (Result<u8, String>, Vec<usize>) {
        let mut exchange = Scripted {
            others: others.iter().map(|error| error.map(Into::into)).collect(),
            lengths: Vec::new(),
        };
        let outcome = agree(&mut exchange, mine.map_err(SetupError::new));
        (outcome.map_err(|error| error.0), exchange.lengths)
    }

    #[test]
    fn a_healthy_job_pays_one_byte() {
        assert_eq!(agree_with(&[None, None], Ok(7)), (Ok(7), vec![1]));
    }

    #[test]
    fn a_healthy_rank_hears_of_the_lowest_failure() {
        let (outcome, _) = agree_with(&[None, Some("no device"), Some("no memory")], Ok(7));
        assert_eq!(outcome, Err("rank 2 failed: no device".into()));
    }

    #[test]
    fn a_failed_rank_keeps_its_error_and_still_takes_part() {
        let expected = (Err("mine".into()), vec![1, TEXT_BYTES]);
        assert_eq!(agree_with(&[Some("theirs")], Err("mine")), expected);
    }

    #[test]
    fn a_long_error_is_cut_at_a_character() {
        let (outcome, _) = agree_with(&[Some(&"€".repeat(1000))], Ok(7));
        let kept = "€".repeat(TEXT_BYTES / 3);
        assert_eq!(outcome, Err(format!("rank 1 failed: {kept}")));
    }
}
