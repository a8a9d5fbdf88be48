MODEL (description "Unlocks by riders, without those of the mechanics at the depot");

SELECT * FROM __source("unlocks") WHERE station <> 'depot'
