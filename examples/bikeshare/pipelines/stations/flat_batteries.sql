MODEL (sink workshop, description "Bikes that came back nearly empty, or without a reading");

SELECT bike, station, battery FROM __source("returns") WHERE battery < 20 OR battery IS NULL
